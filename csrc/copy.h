// The forward copy: writes each covered cell of the padded array, from the source or the fill.
#pragma once

#include <memory>
#include <string_view>

#include "tables.h"
#include "threads.h"

namespace anypad {

// Repeats the first `period` bytes up to `total`, doubling while the pattern fits in cache. This is
// the fastest way to write a wide border, however short the axis that it repeats.
void repeat(char* bytes, Index period, Index total);

// The general copy, for any strides and any packet. It is fastest on long rows, where it is one
// memmove.
void copy_packets(const Stream& packets, Index packet);

class Copy {
 public:
  // The fill repeats every `item` bytes.
  Copy(Geometry geometry, Index item, const Kernels& kernels, bool has_tables);
  // The same copy with recipes, which take long to compile and are quicker to run.
  std::shared_ptr<const Copy> with_tables() const {
    return std::make_shared<const Copy>(geometry, item_, kernels_, /*has_tables=*/true);
  }
  void run(const char* source, char* padded, std::string_view fill, Team team) const;

  const Geometry geometry;
  Index bytes = 0;  // The memory traffic of one run.
  Index rows = 1;   // How many times the innermost axis is written.

 private:
  struct Walk;

  Index item_;
  const Kernels& kernels_;
  int dense_level_;  // From this axis inwards, every padded byte is written and they are adjacent.
  Tables tables_;
  std::vector<RowRun> row_;  // Empty if vectors cannot write a row in a few runs.
  Tasks tasks_;
};

}  // namespace anypad
