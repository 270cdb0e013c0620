// Chooses the innermost axes of a copy or a sum that recipes will write.
#pragma once

#include "geometry.h"
#include "recipe.h"

namespace anypad {

enum class Direction { kToPadded, kToSource };

// The recipes of a copy or a sum. A block is one position of the axis at `level`, with all axes
// inside it.
struct Tables {
  // The written array must be dense below `outermost`. A table is made only if it will be used
  // enough to repay compiling it.
  Tables(const Geometry&, Direction, int outermost, Units);
  Tables() = default;

  // Calls follow(table, groups) for as many blocks as the tables can take, and leaves the rest in
  // `blocks`.
  template <class Follow>
  void take(int at_level, Stream& blocks, bool consecutive, Follow&& follow) const {
    if (at_level != level) return;
    for (const Table& table : by_falling_group) {
      const Index group = table.group;
      if (blocks.count < group || (group > 1 && !consecutive)) continue;
      const Index groups = group == 1 ? blocks.count : blocks.count / group, done = groups * group;
      follow(table, Stream{blocks.from, blocks.from_stride * group, blocks.to,
                           blocks.to_stride * group, groups});
      blocks.count -= done;
      if (blocks.count == 0) break;
      blocks.from += done * blocks.from_stride;
      blocks.to += done * blocks.to_stride;
    }
  }

  // A task's length along this level should be a multiple of this.
  Index group(int at_level) const { return at_level == level ? by_falling_group[0].group : 1; }

  int level = kMaxRank;
  std::vector<Table> by_falling_group;
};

}  // namespace anypad
