#include "adjoint_sum.h"

#include <cstring>

namespace anypad {
namespace {

// The part of a run that reads sources in `range`, and how many of its cells come before that.
std::pair<Run, Index> reading(Run run, Range range) {
  if (run.step == 0) {
    if (run.source < range.begin || run.source >= range.end) run.length = 0;
    return {run, 0};
  }
  const Index near = run.step > 0 ? range.begin - run.source : run.source - (range.end - 1);
  const Index skipped = std::max<Index>(0, near);
  const Index length = std::min(run.length, near + range.end - range.begin) - skipped;
  return {{run.source + skipped * run.step, run.step, length}, skipped};
}

// The segment that reads the whole axis once and in order, if there is one.
const Segment* interior_of(const Axis& axis) {
  for (const Segment& segment : axis.segments) {
    const Run& run = segment.cycle[0];
    if (segment.length == axis.size && run.length == axis.size && run.source == 0 &&
        run.step == 1) {
      return &segment;
    }
  }
  return nullptr;
}

}  // namespace

// One task's recursion through the axes. A task owns a range of the source and visits every padded
// cell that adds to it, so no two threads share a sum. `fresh` means that the sums hold nothing
// yet: the interior then goes first and assigns them, which saves a pass of zeroing.
struct AdjointSum::Walk {
  const AdjointSum& sum;
  Range box[kMaxRank];

  void add_blocks(int level, Stream& blocks, bool consecutive, bool fresh) const {
    sum.tables_.take(level, blocks, consecutive, [&](const Table& table, const Stream& groups) {
      if (fresh) return sum.sums_.gather(table.recipe(), groups);
      // A recipe assigns. To add to existing sums, run it into scratch and then add that.
      alignas(kWidestVector) char scratch[kMaxBlockBytes];
      const Index size = table.group * sum.geometry.axes[level].stride * sum.widening_;
      const Index most = kMaxBlockBytes / size;
      for (Index done = 0; done < groups.count; done += most) {
        const Index count = std::min(groups.count - done, most);
        sum.sums_.gather(table.recipe(), {groups.from + done * groups.from_stride,
                                          groups.from_stride, scratch, size, count});
        sum.wide_.add({scratch, size, groups.to + done * groups.to_stride, groups.to_stride, count},
                      size / sum.sums_.sum_bytes);
      }
    });
    for (Index i = 0; i < blocks.count; ++i) {
      descend(level + 1, blocks.to + i * blocks.to_stride, blocks.from + i * blocks.from_stride,
              fresh);
    }
  }

  // `sums` points at the first source position of the box.
  void descend(int level, char* sums, const char* padded, bool fresh) const {
    const Axis& axis = sum.geometry.axes[level];
    const Range owned = box[level];
    const Index stride = axis.stride * sum.widening_;
    const bool is_row = level == sum.geometry.rank() - 1;
    const Segment* interior = interior_of(axis);
    if (fresh && (is_row || !interior)) {
      const int inner = std::max(level, sum.tasks_.level());
      const Index positions = box[inner].end - box[inner].begin;
      std::memset(sums, 0, positions * sum.geometry.axes[inner].stride * sum.widening_);
      fresh = false;
    }
    const auto add = [&](const Segment& segment, bool assign) {
      segment.for_each_run(segment.clip({0, axis.padded_size}), [&](Index at, Run whole) {
        const auto [run, skipped] = reading(whole, owned);
        if (run.length <= 0) return;
        Stream stream{padded + (at + skipped) * axis.padded_stride, axis.padded_stride,
                      sums + (run.source - owned.begin) * stride, run.step * stride, run.length};
        if (is_row) return sum.sums_.add(stream, sum.geometry.packet / sum.sums_.item_bytes);
        add_blocks(level, stream, run.step == 1, assign);
      });
    };
    if (interior) add(*interior, fresh);
    for (const Segment& segment : axis.segments) {
      if (&segment != interior) add(segment, false);
    }
  }
};

AdjointSum::AdjointSum(Geometry given, Float format, bool is_long, const Kernels& kernels)
    : geometry(std::move(given)),
      sums_((is_long ? kernels.long_sums : kernels.sums)[int(format)]),
      wide_(kernels.sums[int(format == Float::kFloat64 ? format : Float::kFloat32)]),
      widening_(sums_.sum_bytes / sums_.item_bytes) {
  require(geometry.packet % sums_.item_bytes == 0 && geometry.packet * widening_ <= kTaskBytes,
          "a packet is too large or not a whole number of floats");
  const std::vector<Axis>& axes = geometry.axes;
  std::vector<Index> sizes(axes.size());
  Index dense = geometry.packet;
  bytes = geometry.packet;
  for (int level = geometry.rank() - 1; level >= 0; --level) {
    require(axes[level].stride == dense, "the sums are not dense");
    sizes[level] = axes[level].size;
    dense *= axes[level].size;
    bytes *= axes[level].padded_size;
  }
  bytes = std::max(bytes, dense);
  tables_ = Tables(geometry, Direction::kToSource, 0,
                   {sums_.item_bytes, sums_.sum_bytes, sums_.gather ? kernels.vector_bytes : 0});

  int level = 0;
  while (axes[level].stride * widening_ > kTaskBytes) ++level;
  const Index group = tables_.group(level);
  tasks_ = Tasks(sizes, level, kTaskBytes / (axes[level].stride * widening_) / group * group);
}

void AdjointSum::run(char* source, const char* padded, Team team) const {
  const auto run_task = [&](Index task) {
    Walk walk{*this, {}};
    tasks_.box(task, walk.box);
    char* owned = source;
    for (int level = 0; level <= tasks_.level(); ++level) {
      owned += walk.box[level].begin * geometry.axes[level].stride;
    }
    if (widening_ == 1) return walk.descend(0, owned, padded, true);
    alignas(kWidestVector) char sums[kTaskBytes];
    walk.descend(0, sums, padded, true);
    const Range range = walk.box[tasks_.level()];
    const Index length = (range.end - range.begin) * geometry.axes[tasks_.level()].stride;
    sums_.round(sums, owned, length / sums_.item_bytes);
  };
  parallel_for(tasks_.count(), bytes, team, std::cref(run_task));
}

}  // namespace anypad
