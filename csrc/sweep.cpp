#include "sweep.h"

#include <cstdlib>

#include "copy.h"

namespace anypad {
namespace {

constexpr Index kLongLoop = 16;
constexpr Index kTileBytes = 24 << 10;
// The least that a block averages in a tile, to repay its setup.
constexpr Index kBlockBytes = 4 << 10;
constexpr Index kRowBytes = 32;  // The least that a row costs, however short it is.

// The run that covers a position of a view, from that position on.
Run run_at(const ViewAxis& axis, Index position, Index length) {
  if (axis.segments.empty()) return {axis.first + position, 1, length - position};
  const Segment& segment = axis.segments[0];
  Index skipped = position % segment.period;
  for (const Run& run : segment.cycle) {
    if (skipped < run.length) {
      return {run.source + skipped * run.step, run.step, run.length - skipped};
    }
    skipped -= run.length;
  }
  return {};  // Unreachable, since the runs add up to the period.
}

// The axis to cut tasks along, or -1: the outermost that gives enough tasks, or else the longest. A
// task must own all that adds to its cells, and find them at the same position in each view.
int task_axis_of(const Step& step) {
  int found = -1;
  Index longest = 1;
  for (int axis = 0; axis < int(step.lengths.size()) && longest < kLongLoop; ++axis) {
    const auto is_straight = [&](const View& view) { return view.axes[axis].segments.empty(); };
    if (axis != step.axis && step.views[0].axes[axis].stride != 0 && step.lengths[axis] > longest &&
        std::all_of(step.views.begin(), step.views.end(), is_straight)) {
      found = axis;
      longest = step.lengths[axis];
    }
  }
  return found;
}

bool has_right_views(const Step& step) {
  const size_t views = step.views.size();
  switch (step.kind) {
    case Kind::kWeightedSum:
      return views % 2 == 1 && views >= 3 && views <= kMaxViews;
    case Kind::kAffine:
      return views == 4 || views == 5;
    case Kind::kRamp:
      return views == 4;
    default:
      return views == 2;
  }
}

}  // namespace

bool Sweep::can_add(const Step& step) const {
  if (step.lengths.size() != lengths_.size()) return false;
  if (task_axis_ < 0) return task_axis_of(step) < 0;
  return task_axis_of(step) == task_axis_ && step.lengths[task_axis_] == lengths_[task_axis_];
}

void Sweep::add(const Step& step, Needs& needs) {
  const size_t rank = step.lengths.size(), views = step.views.size();
  require(rank <= kMaxAxes, "too many axes");
  require(step.kind == Kind::kCopy || format_ >= int(Float::kFloat32), "it cannot sum this format");
  require(has_right_views(step), "the wrong number of views");
  require(step.kind != Kind::kAffine || item_ >= kernels_->sums[format_].item_bytes,
          "a cell is smaller than its format");
  if (blocks_.empty()) {
    lengths_ = step.lengths;
    task_axis_ = task_axis_of(step);
  }
  Index cells = 1;
  for (size_t axis = 0; axis < rank; ++axis) {
    cells = checked_product(cells, step.lengths[axis]);
    for (const View& view : step.views) {
      const std::vector<Segment>& segments = view.axes[axis].segments;
      require(segments.size() <= 1 && (segments.empty() || segments[0].cycle[0].source != kFill),
              "a sweep takes one segment per axis, and no fill");
      require(segments.empty() || step.kind != Kind::kMean, "a mean takes no segments");
    }
  }
  require(step.kind != Kind::kMean || step.axis >= 0, "a mean needs an axis");
  const Index row = rank ? step.lengths.back() : 1;
  bytes += checked_product(cells / row, std::max(checked_product(row, item_), kRowBytes));

  Block block{step.kind, step.axis, step.parameter, {}, {}, {}, {}};
  block.operands.reserve(views);
  for (const View& view : step.views) block.operands.push_back({view.buffer, view.offset, {}});
  cut(step, 0, block, needs);
}

// Cuts a step into blocks, from `axis` inwards, wherever a run of one of its views ends.
void Sweep::cut(const Step& step, size_t axis, const Block& outer, Needs& needs) {
  const size_t rank = step.lengths.size();
  if (axis == rank) {
    const Index item = step.kind == Kind::kCopy || step.kind == Kind::kAffine
                           ? item_
                           : kernels_->sums[format_].item_bytes;
    for (const Operand& operand : outer.operands) {
      Extent extent{0, item};
      for (size_t a = 0; a < rank; ++a) extent.stretch(outer.lengths[a], operand.strides[a]);
      needs.add(operand.buffer, operand.offset, extent, &operand == &outer.operands[0]);
    }
    Block& block = blocks_.emplace_back(outer);
    if (task_axis_ < 0) {
      Loop loops[kMaxAxes];
      block.nest = make_loops(block, 1, loops);
      block.loops.assign(loops, loops + block.nest.rank);
    }
    return;
  }
  const Index length = step.lengths[axis];
  for (Index position = 0; position < length;) {
    Block block = outer;
    Index count = length - position;
    for (size_t v = 0; v < step.views.size(); ++v) {
      const ViewAxis& along = step.views[v].axes[axis];
      const Run run = run_at(along, position, length);
      block.operands[v].offset += checked_product(run.source, along.stride);
      block.operands[v].strides[axis] = run.step * along.stride;
      count = std::min(count, run.length);
    }
    block.lengths[axis] = count;
    cut(step, axis + 1, block, needs);
    position += count;
  }
}

Sweep::Nest Sweep::make_loops(const Block& block, Index tile, Loop* loops) const {
  const int views = int(block.operands.size());
  // Axes that follow each other in memory, in every view, become one loop.
  int rank = 0;
  for (int axis = 0; axis < int(lengths_.size()); ++axis) {
    Index count = axis == task_axis_ ? tile : block.lengths[axis];
    if (count == 1 || (block.kind == Kind::kMean && axis == block.axis)) continue;
    bool merges = rank > 0;
    for (int v = 0; v < views && merges; ++v) {
      merges = loops[rank - 1].strides[v] == count * block.operands[v].strides[axis];
    }
    if (merges) count *= loops[--rank].count;
    loops[rank].count = count;
    for (int v = 0; v < views; ++v) loops[rank].strides[v] = block.operands[v].strides[axis];
    ++rank;
  }
  Index packet = item_;  // A few channels that lie together are copied as one.
  if (block.kind == Kind::kCopy && rank > 1 && loops[rank - 1].count < kLongLoop &&
      loops[rank - 1].strides[0] == item_ && loops[rank - 1].strides[1] == item_) {
    packet *= loops[--rank].count;
  }
  // A short innermost loop is faster interchanged with a long one.
  int inner = rank - 1;
  for (int level = rank - 2; level >= 0 && loops[inner].count < kLongLoop; --level) {
    if (loops[level].count > loops[inner].count) inner = level;
  }
  return {rank, inner, inner == rank - 1 ? rank - 2 : rank - 1, packet};
}

void Sweep::run_block(const Block& block, Nest nest, const Loop* loops, Index begin,
                      char* const* buffers) const {
  const int views = int(block.operands.size()), rank = nest.rank;
  const int inner = nest.inner, second = nest.second;
  Plane plane;
  plane.views = views;
  for (int v = 0; v < views; ++v) {
    const Operand& operand = block.operands[v];
    plane.at[v] = buffers[operand.buffer] + operand.offset;
    if (task_axis_ >= 0) plane.at[v] += begin * operand.strides[task_axis_];
  }
  static constexpr Loop kOnce{1, {}};
  plane.cells = inner < 0 ? &kOnce : &loops[inner];
  plane.lines = second < 0 ? &kOnce : &loops[second];

  const BorderKernels& computed = kernels_->borders[format_ == int(Float::kFloat64)];
  const auto run_plane = [&] {
    if (block.kind == Kind::kRamp) return computed.ramp(plane, double(block.parameter));
    if (block.kind == Kind::kWeightedSum) return computed.weighted_sum(plane);
    if (block.kind == Kind::kAffine) {
      const bool is_complex = item_ == 2 * kernels_->sums[format_].item_bytes;
      return computed.affine[is_complex](plane, block.parameter != 0);
    }
    for (Index line = 0; line < plane.lines->count; ++line) {
      const Loop &cells = *plane.cells, &lines = *plane.lines;
      const Stream stream{plane.at[1] + line * lines.strides[1], cells.strides[1],
                          plane.at[0] + line * lines.strides[0], cells.strides[0], cells.count};
      if (block.kind == Kind::kCopy) {
        copy_packets(stream, nest.packet);
      } else {
        computed.mean(stream, block.operands[1].strides[block.axis], block.lengths[block.axis]);
      }
    }
  };
  if (rank <= 2) return run_plane();
  Index positions[kMaxAxes] = {};
  for (int level = 0; level >= 0;) {
    run_plane();
    for (level = rank - 1; level >= 0; --level) {
      if (level == inner || level == second) continue;
      const Loop& loop = loops[level];
      const bool goes_on = ++positions[level] < loop.count;
      const Index moved = goes_on ? 1 : 1 - loop.count;  // Or else back to the loop's start.
      for (int v = 0; v < views; ++v) plane.at[v] += moved * loop.strides[v];
      if (goes_on) break;
      positions[level] = 0;
    }
  }
}

void Sweep::run(char* const* buffers, Team team) const {
  if (task_axis_ < 0) {
    for (const Block& block : blocks_) run_block(block, block.nest, block.loops.data(), 0, buffers);
    return;
  }
  const Index length = lengths_[task_axis_], slice = bytes / length + 1;
  // All blocks of a tile run while it is in cache. If tiles are cut along one of the two innermost
  // axes, keep them long enough for those loops.
  const bool cuts_lines = task_axis_ >= int(lengths_.size()) - 2;
  const Index tile_bytes = std::max(kTileBytes, Index(blocks_.size()) * kBlockBytes);
  const Index tile =
      std::max(tile_bytes / slice, cuts_lines ? std::min(length / 8, kLongLoop) : 0) + 1;
  const Index each = (kTaskBytes / slice / tile + 1) * tile;
  const auto run_task = [&](Index task) {
    const Index end = std::min(task * each + each, length);
    for (Index begin = task * each; begin < end; begin += tile) {
      for (const Block& block : blocks_) {
        Loop loops[kMaxAxes];
        const Nest nest = make_loops(block, std::min(tile, end - begin), loops);
        run_block(block, nest, loops, begin, buffers);
      }
    }
  };
  parallel_for(divided_up(length, each), bytes, team, std::cref(run_task));
}

}  // namespace anypad
