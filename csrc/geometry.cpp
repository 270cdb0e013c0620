#include "geometry.h"

#include <cmath>
#include <stdexcept>
#include <utility>

namespace anypad {
namespace {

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

}  // namespace

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

Index checked_product(Index a, Index b) {
  require(within(a, -kLimit, kLimit) && within(b, -kLimit, kLimit) &&
              std::fabs(double(a) * double(b)) <= double(kLimit),
          "the array is too large");
  return a * b;
}

void Extent::stretch(Index size, Index stride) {
  require(size > 0, "an axis is empty");
  (stride < 0 ? low : high) += checked_product(size - 1, stride);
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

Tasks::Tasks(std::vector<Index> sizes, int level, Index positions)
    : sizes_(std::move(sizes)), level_(level), positions_(positions) {
  count_ = cuts_ = (sizes_[level] + positions - 1) / positions;
  for (int outer = 0; outer < level; ++outer) count_ *= sizes_[outer];
}

void Tasks::box(Index task, Range* ranges) const {
  const Index begin = task % cuts_ * positions_;
  ranges[level_] = {begin, std::min(begin + positions_, sizes_[level_])};
  task /= cuts_;
  for (int outer = level_ - 1; outer >= 0; task /= sizes_[outer--]) {
    ranges[outer] = {task % sizes_[outer], task % sizes_[outer] + 1};
  }
  for (size_t inner = level_ + 1; inner < sizes_.size(); ++inner)
    ranges[inner] = {0, sizes_[inner]};
}

}  // namespace anypad
