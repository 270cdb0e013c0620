#include "copy.h"

#include <cstdlib>
#include <cstring>

namespace anypad {
namespace {

constexpr Index kCacheLine = 64;

// Two moves of a fixed size, which may overlap, cover any packet of up to twice that size.
template <int kSize, bool kExact>
void copy_small(const Stream packets, const Index packet) {
  for (Index i = 0; i < packets.count; ++i) {
    const char* from = packets.from + i * packets.from_stride;
    char* to = packets.to + i * packets.to_stride;
    std::memmove(to, from, kSize);
    if (!kExact) std::memmove(to + packet - kSize, from + packet - kSize, kSize);
  }
}

// Its strides are constants, so that the compiler can use vectors.
template <int kSize>
void copy_reversed(const char* from, char* to, const Index count) {
  for (Index i = 0; i < count; ++i) std::memmove(to + i * kSize, from - i * kSize, kSize);
}

// Compiles a row for write_rows. Empty if vectors cannot write it in a few runs.
std::vector<RowRun> runs_of(const Axis& row, Index packet, Index vector_bytes) {
  constexpr Index kMaxRowRuns = 8;
  if (packet > vector_bytes || row.stride != packet || row.padded_stride != packet) return {};
  std::vector<RowRun> compiled;
  compiled.reserve(kMaxRowRuns);
  for (const Segment& segment : row.segments) {
    if (segment.length > segment.period) return {};  // Repeating one period is faster.
    segment.for_each_run(segment.clip({0, row.padded_size}), [&](Index at, Run run) {
      const Index count = std::min(run.length, vector_bytes / packet);
      const Index lowest = run.step < 0 ? count - 1 : 0;  // The packet that is read first.
      RowRun& part = compiled.emplace_back();
      part.to = at * packet;
      part.bytes = run.length * packet;
      part.chunk = count * packet;
      if (run.source == kFill) return;
      part.from = (run.source - lowest) * packet;
      part.step = run.step;
      part.read = run.step == 0 ? packet : part.chunk;
      for (Index i = 0, byte = 0; i < count; ++i) {
        const Index first = (lowest + i * run.step) * packet;
        for (Index j = 0; j < packet; ++j) part.picks[byte++] = std::uint8_t(kTake + first + j);
      }
    });
  }
  if (Index(compiled.size()) > kMaxRowRuns) return {};
  return compiled;
}

}  // namespace

void copy_packets(const Stream& packets, const Index packet) {
  if (packets.from_stride == packet && packets.to_stride == packet) {
    std::memmove(packets.to, packets.from, packets.count * packet);
    return;
  }
  if (packets.from_stride == -packet && packets.to_stride == packet) {
    if (packet == 2) return copy_reversed<2>(packets.from, packets.to, packets.count);
    if (packet == 4) return copy_reversed<4>(packets.from, packets.to, packets.count);
    if (packet == 8) return copy_reversed<8>(packets.from, packets.to, packets.count);
  }
  if (packet == 1) return copy_small<1, true>(packets, packet);
  if (packet == 2) return copy_small<2, true>(packets, packet);
  if (packet == 3) return copy_small<2, false>(packets, packet);
  if (packet == 4) return copy_small<4, true>(packets, packet);
  if (packet < 8) return copy_small<4, false>(packets, packet);
  if (packet == 8) return copy_small<8, true>(packets, packet);
  if (packet <= 16) return copy_small<8, false>(packets, packet);
  for (Index i = 0; i < packets.count; ++i) {
    std::memmove(packets.to + i * packets.to_stride, packets.from + i * packets.from_stride,
                 packet);
  }
}

void repeat(char* bytes, Index period, Index total) {
  for (Index done = period; done < total;) {
    const Index length = std::min(period, total - done);
    std::memcpy(bytes + done, bytes, length);
    done += length;
    if (period < kTaskBytes / 8) period = done;
  }
}

// One task's recursion through the axes. A null source stands for the fill.
struct Copy::Walk {
  const Copy& copy;
  std::string_view fill;  // A whole number of items.
  bool is_one_byte;       // True if all bytes of the fill are equal, as those of zero are.
  Range box[kMaxRank];

  Walk(const Copy& copy, std::string_view fill, bool is_one_byte)
      : copy(copy), fill(fill), is_one_byte(is_one_byte) {}

  void fill_bytes(char* to, Index total) const {
    if (is_one_byte) {
      std::memset(to, fill[0], total);
      return;
    }
    for (Index done = 0; done < total; done += fill.size()) {
      std::memcpy(to + done, fill.data(), std::min(total - done, Index(fill.size())));
    }
  }

  void write_row(const Stream& packets) const {
    const Index packet = copy.geometry.packet;
    if (packets.from) return copy_packets(packets, packet);
    fill_bytes(packets.to, packet);
    copy_packets(
        {packets.to, 0, packets.to + packets.to_stride, packets.to_stride, packets.count - 1},
        packet);
  }

  void write_blocks(int level, Stream& blocks, bool consecutive) const {
    if (blocks.from) {
      copy.tables_.take(level, blocks, consecutive, [&](const Table& table, const Stream& groups) {
        copy.kernels_.shuffle[copy.item_ % 4 == 0](table.recipe(), groups, fill.data());
      });
      if (level == copy.geometry.rank() - 2 && !copy.row_.empty()) {
        const RowRun* first = copy.row_.data();
        return copy.kernels_.write_rows(first, first + copy.row_.size(), blocks, fill.data());
      }
    }
    for (Index i = 0; i < blocks.count; ++i) {
      descend(level + 1, blocks.from ? blocks.from + i * blocks.from_stride : nullptr,
              blocks.to + i * blocks.to_stride);
    }
  }

  void descend(int level, const char* source, char* padded) const {
    const Axis& axis = copy.geometry.axes[level];
    const Index stride = axis.padded_stride;
    const bool dense = level >= copy.dense_level_ && level >= copy.tasks_.level();
    for (const Segment& segment : axis.segments) {
      const Range range = segment.clip(box[level]);
      if (range.begin >= range.end) continue;
      const Index end = dense ? std::min(range.end, range.begin + segment.period) : range.end;
      segment.for_each_run({range.begin, end}, [&](Index at, Run run) {
        const char* from =
            source && run.source != kFill ? source + run.source * axis.stride : nullptr;
        Stream stream{from, run.step * axis.stride, padded + at * stride, stride, run.length};
        if (dense && !from) return fill_bytes(stream.to, run.length * stride);
        const bool is_long_constant = dense && stream.from_stride == 0 &&
                                      run.length > (level == copy.geometry.rank() - 1 ? 16 : 1);
        if (is_long_constant) stream.count = 1;
        if (level == copy.geometry.rank() - 1) {
          write_row(stream);
        } else {
          write_blocks(level, stream, run.step == 1);
        }
        if (is_long_constant) repeat(padded + at * stride, stride, run.length * stride);
      });
      if (end < range.end) {
        repeat(padded + range.begin * stride, segment.period * stride,
               (range.end - range.begin) * stride);
      }
    }
  }
};

Copy::Copy(Geometry given, Index item, const Kernels& kernels, bool has_tables)
    : geometry(std::move(given)), item_(item), kernels_(kernels), dense_level_(geometry.rank()) {
  require(item > 0 && geometry.packet % item == 0, "a packet is not a whole number of items");
  const std::vector<Axis>& axes = geometry.axes;
  for (Index stride = geometry.packet; dense_level_ > 0; --dense_level_) {
    const Axis& axis = axes[dense_level_ - 1];
    if (axis.padded_stride != stride || axis.covered() != axis.padded_size) break;
    stride *= axis.padded_size;
  }
  // Vectors start on whole items, so one vector of fill serves them all.
  if (has_tables && kernels.vector_bytes % item == 0) {
    tables_ = Tables(geometry, Direction::kToPadded, std::max(0, dense_level_ - 1),
                     {item, item, kernels.vector_bytes});
  }

  std::vector<Index> sizes;
  sizes.reserve(axes.size());
  for (const Axis& axis : axes) sizes.push_back(axis.padded_size);
  // A packet far from its neighbours costs a whole cache line.
  bytes = std::max(geometry.packet, std::min(std::abs(axes.back().padded_stride), kCacheLine));
  int cut_level = 0;
  Index positions = 1;
  for (int level = geometry.rank() - 1; level >= 0; --level) {
    if (bytes <= kTaskBytes || level >= std::min(tables_.level, geometry.rank() - 1)) {
      const Index group = tables_.group(level);
      const bool is_small = bytes * axes[level].covered() <= kTaskBytes;
      cut_level = level;
      positions = is_small ? sizes[level] : (kTaskBytes / bytes / group + 1) * group;
    }
    bytes *= axes[level].covered();
    if (level < geometry.rank() - 1) rows *= axes[level].covered();
  }
  tasks_ = Tasks(std::move(sizes), cut_level, positions);
  if (tasks_.level() < geometry.rank() - 1) {  // Each task has whole rows.
    row_ = runs_of(axes.back(), geometry.packet, kernels.vector_bytes);
  }
}

void Copy::run(const char* source, char* padded, std::string_view fill, Team team) const {
  require(Index(fill.size()) == item_, "the fill is not one item");
  const bool is_one_byte = fill.find_first_not_of(fill[0]) == fill.npos;
  char pattern[16 * kWidestVector];
  if (fill.size() <= sizeof pattern) {
    std::memcpy(pattern, fill.data(), fill.size());
    fill = {pattern, sizeof pattern / fill.size() * fill.size()};
    if (is_one_byte) {
      std::memset(pattern, pattern[0], sizeof pattern);
    } else {
      repeat(pattern, item_, Index(fill.size()));
    }
  }
  const auto run_task = [&](Index task) {
    Walk walk(*this, fill, is_one_byte);
    tasks_.box(task, walk.box);
    walk.descend(0, source, padded);
  };
  parallel_for(tasks_.count(), bytes, team, std::cref(run_task));
}

}  // namespace anypad
