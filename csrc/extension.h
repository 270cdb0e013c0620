// Reads small patches of an array's extension, so that a filter needs no padded copy.
//
// Each ghost cell of an axis comes from a table, as a weighted sum of that axis's cells and a fill.
// A side that no table describes has a slab, which holds that side of the extension, but for the
// corners that the slab of an earlier axis holds.
#pragma once

#include "reader.h"
#include "step.h"

namespace anypad {

// The buffers of a correlation. Fills and slabs follow these.
enum { kInput, kResult, kWeights, kFirstOperand };

// Consecutive ghost cells, each a sum of terms and of a share of the fill.
struct GhostRun {
  struct Term {
    Index source, step;
    double weight;
  };

  Index end;  // Counted from the side's first cell.
  double share;
  std::vector<Term> terms;
};

// The ghost cells on one side of an axis, from the lowest position to the highest.
struct Ghosts {
  Index first, count;
  int buffer;  // The slab, or the fill, or -1.
  // Only a slab has these, for each axis.
  std::vector<Index> strides;
  std::vector<Range> box;
  std::vector<GhostRun> runs;  // A table, which repeats.

  bool is_slab() const { return !strides.empty(); }
};

// One axis of a correlation. Its windows read the positions from `first` up to `first + reach()`.
struct FilterAxis {
  Index order;  // Axes are padded in this order, which decides the corners.
  Index size, first, length, stride, result_stride, taps, dilation;
  // The stride is between taps, or with one tap between kernels. An axis of a separable filter
  // has its own first weight, unless that is -1.
  Index first_weight, weight_stride;
  Ghosts sides[2];

  Index span() const { return (taps - 1) * dilation; }
  Index reach() const { return length + span(); }
  Range outside_slabs() const {
    return {sides[0].is_slab() ? 0 : first, sides[1].is_slab() ? size : first + reach()};
  }
};

// The positions first, first + step, ...
struct Line {
  Index first, step, count;

  // How many of them lie before a position.
  Index before(Index position) const {
    const Index room = step == 1 ? position - first : divided_up(position - first, step);
    return std::clamp<Index>(room, 0, count);
  }
};

// Scratch memory for some positions of the last two axes. Its cells are adjacent.
struct Patch {
  char* to;
  Index pitch;
  Line lines[2];  // Its rows, and the cells of each.
};

class Extension {
 public:
  static constexpr Index kMaxPacket = 64;

  // `parts` is 2 for complex numbers, and a cell is a `packet` of floats of `item` bytes each.
  Extension(const std::vector<FilterAxis>& axes, Index item, Index parts, Index packet,
            const FilterKernels& kernels, char* const* buffers);

  // Writes a patch. `positions` has its place on each axis but the last two.
  void read(const Index* positions, Patch patch) const;

 private:
  void add(int level, const char* from, const Index* positions, const Patch& patch, double weight,
           bool adds) const;
  template <class AddSource>
  Index add_ghosts(int axis, Index position, const Patch& patch, double weight, bool adds,
                   AddSource&& add_source) const;
  void copy_slab(int axis, bool is_after, const Index* positions, const Patch& patch) const;
  void move(const char* from, Index row, Index cell, const Patch& patch, double weight,
            bool adds) const;
  Patch part(const Patch& patch, int line, Index begin, Index end) const;

  const std::vector<FilterAxis>& axes_;
  const int rows_;  // The number of the axis along which the rows follow each other.
  const Index packet_, cell_;
  const FilterKernels& kernels_;
  char* const* const buffers_;
  std::vector<int> order_;
  std::vector<char> fills_;  // For each side, a packet that repeats its fill.
  bool has_slabs_ = false;
};

}  // namespace anypad
