#include "geometry.h"

#include <utility>

namespace anypad {
namespace {

constexpr Index kMaxPacketBytes = 4096;  // A longer stretch stays a loop, so that threads share it.

bool within(Index value, Index low, Index high) { return low <= value && value <= high; }

void check(Segment& segment, const Axis& axis) {
  require(within(segment.start, 0, axis.padded_size) &&
              within(segment.length, 1, axis.padded_size - segment.start),
          "a segment lies outside the padded axis");
  require(!segment.cycle.empty(), "a segment has no runs");
  segment.period = 0;
  for (const Run& run : segment.cycle) {
    require(within(run.length, 1, segment.length - segment.period) && within(run.step, -1, 1),
            "a run has a bad length or step");
    require((run.source == kFill && run.step == 0) ||
                (within(run.source, 0, axis.size - 1) &&
                 within(run.source + (run.length - 1) * run.step, 0, axis.size - 1)),
            "a run reads outside the source axis");
    segment.period += run.length;
  }
}

bool is_straight(const Axis& axis) {
  const Run& run = axis.segments[0].cycle[0];
  return run.length == axis.padded_size && run.source != kFill &&
         (run.step == 1 || run.length == 1);
}

bool is_plain(const Axis& axis) { return is_straight(axis) && axis.size == axis.padded_size; }

}  // namespace

void Extent::stretch(Index size, Index stride) {
  require(size > 0, "an axis is empty");
  Index& end = stride < 0 ? low : high;
  end += checked_product(size - 1, stride);
}

Segment Segment::of_cycle(Index start, Index length, Index phase, const Run* runs, Index count) {
  Segment result{start, length, {}};
  if (length == 0) return result;
  Index period = 0;
  for (Index i = 0; i < count; ++i) period += runs[i].length;
  require(count == 0 || phase < period, "a phase lies outside its cycle");
  if (count == 0 || period == 1) {
    require(count <= 1, "a run is empty");
    require(count == 0 || runs[0].source >= 0, "a run reads outside the source axis");
    result.period = length;
    result.cycle = {{count ? runs[0].source : kFill, 0, length}};
    return result;
  }
  result.period = std::min(period, length);
  for (Index i = 0, left = result.period; left > 0; i = (i + 1) % count) {
    const Run& run = runs[i];
    const Index taken = std::min(run.length - phase, left);
    if (taken > 0) {
      result.cycle.push_back({run.source + phase * run.step, run.step, taken});
      require(result.cycle.back().source >= 0, "a run reads outside the source axis");
      left -= taken;
    }
    phase = std::max<Index>(0, phase - run.length);
  }
  return result;
}

Index Axis::covered() const {
  Index cells = 0;
  for (const Segment& segment : segments) cells += segment.length;
  return cells;
}

Geometry::Geometry(std::vector<Axis> given, Index packet)
    : axes(std::move(given)), packet(packet), source{0, packet}, padded{0, packet} {
  require(within(Index(axes.size()), 1, kMaxRank) && within(packet, 1, kLimit),
          "bad rank or packet");
  Index bytes = packet, padded_bytes = packet;
  for (Axis& axis : axes) {
    bytes = checked_product(bytes, axis.size);
    padded_bytes = checked_product(padded_bytes, axis.padded_size);
    source.stretch(axis.size, axis.stride);
    padded.stretch(axis.padded_size, axis.padded_stride);
    Index reached = 0;
    for (Segment& segment : axis.segments) {
      check(segment, axis);
      require(segment.start >= reached, "segments overlap or are out of order");
      reached = segment.start + segment.length;
    }
    require(reached > 0, "an axis has no segments");
  }
}

Geometry Geometry::merged(std::vector<Axis> axes, Index item, bool is_whole, Index& offset) {
  size_t kept = 0;
  for (Axis& axis : axes) {
    if (is_straight(axis) && (!is_whole || is_plain(axis))) {
      Run& run = axis.segments[0].cycle[0];
      require(run.source >= 0 && run.source + run.length <= axis.size, "a view leaves its axis");
      offset += checked_product(run.source, axis.stride);
      axis.size = axis.padded_size;
      run = {0, 1, axis.size};
      if (axis.size == 1) continue;
      // Merge neighbouring plain axes that are contiguous in memory.
      if (kept > 0 && is_plain(axes[kept - 1]) &&
          axes[kept - 1].stride == checked_product(axis.size, axis.stride) &&
          axes[kept - 1].padded_stride == checked_product(axis.size, axis.padded_stride)) {
        --kept;
        run.length = checked_product(axis.size, axes[kept].size);
        axis.size = axis.padded_size = axis.segments[0].length = run.length;
      }
    }
    std::swap(axes[kept++], axis);
  }
  axes.resize(kept);
  Index packet = item;  // Channels that lie together move as one.
  if (axes.size() > 1 && is_plain(axes.back()) && axes.back().stride == item &&
      axes.back().padded_stride == item && axes.back().size <= kMaxPacketBytes / item) {
    packet *= axes.back().size;
    axes.pop_back();
  }
  if (axes.empty()) axes.push_back({1, 1, packet, packet, {Segment::straight(0, 1, 0)}});
  Index dense = packet;
  for (auto axis = axes.rbegin(); is_whole && axis != axes.rend(); ++axis) {
    if (axis->size == 1) axis->stride = dense;  // An axis of length 1 may have any stride.
    dense = checked_product(dense, axis->size);
  }
  return {std::move(axes), packet};
}

Tasks::Tasks(std::vector<Index> sizes, int level, Index positions)
    : sizes_(std::move(sizes)), level_(level), positions_(positions) {
  count_ = cuts_ = divided_up(sizes_[level], positions);
  for (int outer = 0; outer < level; ++outer) count_ *= sizes_[outer];
}

void Tasks::box(Index task, Range* ranges) const {
  const Index begin = task % cuts_ * positions_;
  ranges[level_] = {begin, std::min(begin + positions_, sizes_[level_])};
  task /= cuts_;
  for (int outer = level_ - 1; outer >= 0; --outer) {
    const Index position = task % sizes_[outer];
    ranges[outer] = {position, position + 1};
    task /= sizes_[outer];
  }
  for (size_t inner = level_ + 1; inner < sizes_.size(); ++inner)
    ranges[inner] = {0, sizes_[inner]};
}

}  // namespace anypad
