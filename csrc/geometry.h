// Which source cell goes where in a padded array. It is bounds-checked when it is constructed.
#pragma once

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <vector>

#include "kernels.h"

namespace anypad {

constexpr int kMaxRank = 65;
// Far above any real array, and low enough that sums over all axes cannot overflow.
constexpr Index kLimit = Index{1} << 55;
constexpr Index kFill = -1;  // The source of a run that holds the fill.

// Both throw std::invalid_argument on failure, which Python sees as ValueError.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline Index checked_product(Index a, Index b) {
  require(-kLimit <= std::min(a, b) && std::max(a, b) <= kLimit &&
              std::fabs(double(a) * double(b)) <= double(kLimit),
          "the array is too large");
  return a * b;
}

inline Index divided_up(Index a, Index b) { return (a + b - 1) / b; }

// Bytes [low, high) around an array's first element.
struct Extent {
  Index low, high;
  void stretch(Index size, Index stride);
  bool holds(const Extent& other) const { return low <= other.low && other.high <= high; }
};

struct Range {
  Index begin, end;
};

// Consecutive padded cells that read source, source + step, ...
struct Run {
  Index source, step, length;
};

// Padded positions [start, start + length), which repeat a cycle of runs.
struct Segment {
  Index start, length;
  std::vector<Run> cycle;
  Index period = 0;

  static Segment straight(Index start, Index length, Index source) {
    return {start, length, {{source, 1, length}}};
  }
  // The cycle is rotated to start at the phase, and cut to the length. With no runs it is the fill.
  static Segment of_cycle(Index start, Index length, Index phase, const Run* runs, Index count);

  Range clip(Range range) const {
    return {std::max(range.begin, start), std::min(range.end, start + length)};
  }

  // Calls visit(position, run) for the runs of a clipped range, cut to fit it.
  template <class Visit>
  void for_each_run(Range range, Visit&& visit) const {
    Index skipped = range.begin - start;
    if (skipped >= period) skipped %= period;
    for (Index at = range.begin; at < range.end;) {
      for (const Run& run : cycle) {
        const Index length = std::min(run.length - skipped, range.end - at);
        if (length > 0) {
          visit(at, Run{run.source + skipped * run.step, run.step, length});
          at += length;
        }
        skipped = std::max<Index>(0, skipped - run.length);
      }
    }
  }
};

// Strides are in bytes. Positions that no segment covers are left alone.
struct Axis {
  Index size, padded_size, stride, padded_stride;
  std::vector<Segment> segments;

  Index covered() const;
};

// The axes of a copy, from outermost to innermost. They index packets: groups of adjacent cells, of
// `packet` bytes each.
struct Geometry {
  Geometry(std::vector<Axis> axes, Index packet);
  // Merges axes into as few loops as possible. Unless `is_whole`, a source axis is cut to the part
  // that is read, which moves the source's `offset`.
  static Geometry merged(std::vector<Axis> axes, Index item, bool is_whole, Index& offset);
  int rank() const { return int(axes.size()); }

  std::vector<Axis> axes;
  Index packet;
  Extent source, padded;
};

// Cuts an index space into tasks: one index on each axis before `level`, a range on that one.
// The cut ignores the number of threads, so sums come out the same with any.
class Tasks {
 public:
  Tasks() = default;
  Tasks(std::vector<Index> sizes, int level, Index positions);
  Index count() const { return count_; }
  int level() const { return level_; }
  void box(Index task, Range* ranges) const;

 private:
  std::vector<Index> sizes_;
  int level_ = 0;
  Index positions_ = 1, cuts_ = 1, count_ = 1;
};

}  // namespace anypad
