// The weighted job: rewrites some cells of every line of an array as sums of its other cells.
#pragma once

#include <array>

#include "geometry.h"
#include "threads.h"

namespace anypad {

class Blend {
 public:
  // Offsets and strides are in bytes.
  struct Loop {
    Index size, stride;
  };
  struct Term {
    Index offset;
    double weight;
  };
  // The sum of the terms, in order, plus `share` of one of the two fills.
  struct Cell {
    Index offset;
    std::vector<Term> terms;
    double share;
    bool second_fill;
  };
  using Fills = std::array<double, 2>;

  // The loops visit the lines, from outermost to innermost.
  Blend(std::vector<Loop> loops, std::vector<Cell> cells, Float format);
  void run(char* array, Fills fills, Team team) const;

  Extent extent;
  Index bytes = 0;  // The memory traffic of one run.

 private:
  template <class T>
  void descend(size_t level, char* line, const Range* box, Fills fills) const;

  std::vector<Loop> loops_;
  std::vector<Cell> cells_;
  bool is_double_;
  Tasks tasks_;
};

}  // namespace anypad
