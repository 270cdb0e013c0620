#include "tables.h"

#include <utility>

namespace anypad {
namespace {

constexpr Index kMinRepeats = 8;     // Fewer uses do not repay the compiling.
constexpr Index kMinRowVectors = 3;  // Shorter rows are quicker as whole planes.

// Calls visit(source offset, padded offset) for each cell that is a copy of the source.
template <class Visit>
void for_each_cell(const Geometry& geometry, int level, Index source, Index padded, Visit& visit) {
  if (level == geometry.rank()) return visit(source, padded);
  const Axis& axis = geometry.axes[level];
  for (const Segment& segment : axis.segments) {
    segment.for_each_run(segment.clip({0, axis.padded_size}), [&](Index at, Run run) {
      for (Index i = 0; i < run.length && run.source != kFill; ++i) {
        for_each_cell(geometry, level + 1, source + (run.source + i * run.step) * axis.stride,
                      padded + (at + i) * axis.padded_stride, visit);
      }
    });
  }
}

}  // namespace

Tables::Tables(const Geometry& geometry, Direction direction, int outermost, Units units) {
  if (units.vector_bytes == 0) return;
  const bool backward = direction == Direction::kToSource;
  const auto is_readable = [&](const Axis& axis) {
    return (backward ? axis.padded_stride : axis.stride) % units.read == 0;
  };
  int outer = geometry.rank() - 1;
  Index bytes = geometry.packet, padded_bytes = geometry.packet, repeats = 1;
  for (const Axis& axis : geometry.axes) repeats *= axis.padded_size;

  const auto add = [&](auto compile, Index group) {
    std::vector<Link> links;
    auto link = [&](Index source, Index padded) {
      const Index to = (backward ? source : padded) / units.read;
      const Index from = (backward ? padded : source) / units.read;
      for (Index i = 0; i < geometry.packet / units.read; ++i) links.push_back({to + i, from + i});
    };
    const Axis& axis = geometry.axes[outer];
    for (Index i = 0; i < group; ++i) {
      for_each_cell(geometry, outer + 1, i * axis.stride, i * axis.padded_stride, link);
    }
    auto table =
        compile(std::move(links), group * (backward ? bytes : padded_bytes) / units.read, units);
    if (!table) return false;
    table->group = group;
    by_falling_group.push_back(std::move(*table));
    level = outer;
    return true;
  };

  // Grow the block by one axis at a time, from the inside, while it stays small and is used often.
  while (outer > outermost) {
    const Axis& axis = geometry.axes[outer];
    const bool is_row = outer == geometry.rank() - 1;
    const Index larger = std::max(bytes * axis.size, padded_bytes * axis.padded_size);
    if (larger > kMaxBlockBytes * units.read / units.held || !is_readable(axis) ||
        repeats / axis.padded_size < (is_row ? kMinRepeats : kMinRepeats * kMinRepeats)) {
      break;
    }
    bytes *= axis.size;
    padded_bytes *= axis.padded_size;
    repeats /= axis.padded_size;
    --outer;
    if (is_row && larger >= kMinRowVectors * units.vector_bytes && add(Table::for_row, 1)) return;
  }
  if (outer == geometry.rank() - 1) return;

  const Axis& axis = geometry.axes[outer];
  const Index group = std::min(
      {kGroupBytes / std::max(bytes, padded_bytes), axis.size, axis.padded_size, repeats / 2});
  if (group > 1 && is_readable(axis) && (backward || axis.padded_stride == padded_bytes)) {
    add(Table::for_block, group);
  }
  add(Table::for_block, 1);
}

}  // namespace anypad
