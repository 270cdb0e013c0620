#include "sweep.h"

#include <cstdlib>

#include "copy.h"
#include "vector.h"

namespace anypad {
namespace {

constexpr Index kLongLoop = 16;
constexpr Index kRowBytes = 32;  // The least that a row costs, however short it is.

// The innermost loop of a block: where each view starts, and its stride.
struct Line {
  char* at[Sweep::kMaxViews];
  const Index* strides;
  Index count;
  int views;

  template <class T>
  T get(int view, Index i) const {
    return load<T>(at[view] + i * strides[view]);
  }
};

// Terms whose weights stay the same along the line, and then a constant. This is the usual case,
// since a line runs across the border.
template <class T, int kTerms>
void add_terms(const Line& line, const T constant) {
  const char* from[kTerms];
  Index strides[kTerms];
  T weights[kTerms];
  bool is_dense = line.strides[0] == sizeof(T);
  for (int t = 0; t < kTerms; ++t) {
    from[t] = line.at[1 + 2 * t];
    strides[t] = line.strides[1 + 2 * t];
    weights[t] = line.get<T>(2 + 2 * t, 0);
    is_dense &= strides[t] == sizeof(T);
  }
  const auto loop = [&, to = line.at[0], count = line.count](Index stride, auto stride_of) {
    for (Index i = 0; i < count; ++i) {
      T sum = weights[0] * load<T>(from[0] + i * stride_of(0));
      for (int t = 1; t < kTerms; ++t) sum += weights[t] * load<T>(from[t] + i * stride_of(t));
      store<T>(to + i * stride, sum + constant);
    }
  };
  if (is_dense) return loop(sizeof(T), [](int) { return Index{sizeof(T)}; });  // It vectorises.
  loop(line.strides[0], [&](int t) { return strides[t]; });
}

template <class T>
void weighted_sum(const Line& line) {
  int terms = line.views / 2;
  bool is_steady = true;
  for (int t = 0; t < terms; ++t) {
    is_steady &= line.strides[2 + 2 * t] == 0 && line.get<T>(2 + 2 * t, 0) != 0;
  }
  if (is_steady) {
    T constant = T(-0.0);  // Adding it changes nothing, not even the sign of a zero.
    if (terms > 1 && line.strides[2 * terms - 1] == 0) {
      constant = line.get<T>(2 * terms, 0) * line.get<T>(2 * terms - 1, 0);
      --terms;
    }
    if (terms == 1) return add_terms<T, 1>(line, constant);
    if (terms == 2) return add_terms<T, 2>(line, constant);
    if (terms == 3) return add_terms<T, 3>(line, constant);
  }
  for (Index i = 0; i < line.count; ++i) {
    T sum = T(-0.0);
    for (int view = 1; view < line.views; view += 2) {
      const T weight = line.get<T>(view + 1, i);  // A zero must not turn an infinity into NaN.
      sum += weight == 0 ? T(0) : weight * line.get<T>(view, i);
    }
    store<T>(line.at[0] + i * line.strides[0], sum);
  }
}

template <class T>
void ramp(const Line& line, const double width) {
  const auto cell = [width](double edge, double k, double end) {
    return T((width - k) * ((edge - end) / width) + end);
  };
  char* const to = line.at[0];
  const char* const from = line.at[1];
  const Index count = line.count, to_stride = line.strides[0], from_stride = line.strides[1];
  if (line.strides[2] != 0 || line.strides[3] != 0) {
    for (Index i = 0; i < count; ++i) {
      store(to + i * to_stride, cell(line.get<T>(1, i), line.get<T>(2, i), line.get<T>(3, i)));
    }
    return;
  }
  const auto loop = [=, k = line.get<T>(2, 0), end = line.get<T>(3, 0)](Index out, Index in) {
    for (Index i = 0; i < count; ++i) store(to + i * out, cell(load<T>(from + i * in), k, end));
  };
  if (to_stride == sizeof(T) && from_stride == sizeof(T)) return loop(sizeof(T), sizeof(T));
  loop(to_stride, from_stride);
}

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
  return {};  // The runs add up to the period.
}

}  // namespace

void Sweep::add(const Job& job, Needs& needs) {
  const size_t rank = job.lengths.size(), views = job.views.size();
  require(rank <= kMaxAxes, "too many axes");
  require(job.kind == Kind::kCopy || format_ >= int(Float::kFloat32), "it cannot sum this format");
  require(job.kind == Kind::kWeightedSum ? views % 2 == 1 && views >= 3 && views <= kMaxViews
                                         : views == (job.kind == Kind::kRamp ? 4 : 2),
          "the wrong number of views");
  if (blocks_.empty()) lengths_ = job.lengths;
  Index cells = 1;
  for (size_t axis = 0; axis < rank; ++axis) {
    cells = checked_product(cells, job.lengths[axis]);
    // A task must own all that adds to its cells, and find them at the same place in each block.
    bool is_free = int(axis) != job.axis && job.views[0].axes[axis].stride != 0;
    for (const View& view : job.views) {
      const std::vector<Segment>& segments = view.axes[axis].segments;
      is_free &= segments.empty();
      require(segments.size() <= 1 && (segments.empty() || segments[0].cycle[0].source != kFill),
              "a sweep takes one segment per axis, and no fill");
      require(segments.empty() || job.kind != Kind::kMean, "a mean takes no segments");
    }
    if (!is_free || lengths_[axis] != job.lengths[axis]) lengths_[axis] = 0;
  }
  require(job.kind != Kind::kMean || job.axis >= 0, "a mean needs an axis");
  const Index row = rank ? job.lengths.back() : 1;
  bytes += checked_product(cells / row, std::max(checked_product(row, item_), kRowBytes));

  Block block{job.kind, job.axis, job.parameter, {}, {}};
  block.operands.reserve(views);
  for (const View& view : job.views) block.operands.push_back({view.buffer, view.offset, {}});
  cut(job, 0, block, needs);

  // The outermost axis that gives enough tasks, or else the longest.
  task_axis_ = -1;
  for (Index longest = 1, axis = 0; axis < Index(rank) && longest < kLongLoop; ++axis) {
    if (lengths_[axis] > longest) longest = lengths_[task_axis_ = int(axis)];
  }
}

void Sweep::cut(const Job& job, size_t axis, const Block& outer, Needs& needs) {
  const size_t rank = job.lengths.size();
  if (axis == rank) {
    const Index item = job.kind == Kind::kCopy ? item_ : kernels_->sums[format_].item_bytes;
    for (const Operand& operand : outer.operands) {
      Extent extent{0, item};
      for (size_t a = 0; a < rank; ++a) extent.stretch(outer.lengths[a], operand.strides[a]);
      needs.add(operand.buffer, operand.offset, extent, &operand == &outer.operands[0]);
    }
    return blocks_.push_back(outer);
  }
  const Index length = job.lengths[axis];
  for (Index position = 0; position < length;) {
    Block block = outer;
    Index count = length - position;
    for (size_t v = 0; v < job.views.size(); ++v) {
      const ViewAxis& along = job.views[v].axes[axis];
      const Run run = run_at(along, position, length);
      block.operands[v].offset += checked_product(run.source, along.stride);
      block.operands[v].strides[axis] = run.step * along.stride;
      count = std::min(count, run.length);
    }
    block.lengths[axis] = count;
    cut(job, axis + 1, block, needs);
    position += count;
  }
}

void Sweep::run_block(const Block& block, Range range, char* const* buffers) const {
  struct Loop {
    Index count, strides[kMaxViews];
  } loops[kMaxAxes + 1];
  const int views = int(block.operands.size());
  Line line;
  line.views = views;
  for (int v = 0; v < views; ++v) {
    const Operand& operand = block.operands[v];
    line.at[v] = buffers[operand.buffer] + operand.offset;
    if (task_axis_ >= 0) line.at[v] += range.begin * operand.strides[task_axis_];
  }

  // Axes that follow each other in memory, in every view, become one loop.
  int rank = 0;
  for (int axis = 0; axis < int(lengths_.size()); ++axis) {
    Index count = axis == task_axis_ ? range.end - range.begin : block.lengths[axis];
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
  if (rank == 0) loops[rank++] = {1, {}};
  // A short innermost loop is faster interchanged with a long one.
  int inner = rank - 1;
  for (int level = rank - 2; level >= 0 && loops[inner].count < kLongLoop; --level) {
    if (loops[level].count > loops[inner].count) inner = level;
  }
  line.strides = loops[inner].strides;
  line.count = loops[inner].count;

  const bool is_double = format_ == int(Float::kFloat64);
  const auto run_line = [&] {
    const Stream cells{line.at[1], line.strides[1], line.at[0], line.strides[0], line.count};
    switch (block.kind) {
      case Kind::kCopy:
        return copy_packets(cells, packet);
      case Kind::kMean:
        return kernels_->sums[format_].mean(cells, block.operands[1].strides[block.axis],
                                            block.lengths[block.axis]);
      case Kind::kRamp:
        return (is_double ? ramp<double> : ramp<float>)(line, double(block.parameter));
      default:
        return (is_double ? weighted_sum<double> : weighted_sum<float>)(line);
    }
  };
  Index positions[kMaxAxes] = {};
  for (int level = 0; level >= 0;) {
    run_line();
    for (level = rank - 1; level >= 0; --level) {
      if (level == inner) continue;
      const Loop& loop = loops[level];
      const Index step = ++positions[level] < loop.count ? 1 : 1 - loop.count;
      for (int v = 0; v < views; ++v) line.at[v] += step * loop.strides[v];
      if (step == 1) break;
      positions[level] = 0;
    }
  }
}

void Sweep::run(char* const* buffers, Team team) const {
  const Index length = task_axis_ < 0 ? 1 : lengths_[task_axis_];
  // Lines stay long, even where the tasks are cut along them.
  const Index each = std::max(kTaskBytes / (bytes / length + 1) + 1, std::min(length / 8, kLongLoop));
  const auto run_task = [&](Index task) {
    const Range range{task * each, std::min(task * each + each, length)};
    for (const Block& block : blocks_) run_block(block, range, buffers);
  };
  parallel_for((length + each - 1) / each, bytes, team, std::cref(run_task));
}

}  // namespace anypad
