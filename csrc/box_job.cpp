#include "box_job.h"

#include "gil.h"

namespace anypad {
namespace {

constexpr Index kMinKeptRows = 8;  // A copy of fewer is made as quickly as it is found.

// The segments of an axis: a border, the data and a border, as far as they lie in the box.
// `most_reads` is roughly how many cells of a border read one data cell.
std::vector<Segment> segments_of(const Box::Axis& axis, const Cycle* const* cycles,
                                 Index& most_reads) {
  const Index size = axis.size, start = -axis.widths[0], stop = size + axis.widths[1];
  const Index cuts[] = {start, std::clamp<Index>(0, start, stop), std::clamp(size, start, stop),
                        stop};
  std::vector<Segment> segments;
  if (cuts[1] == start && cuts[2] == stop) {
    segments.push_back(Segment::straight(0, stop - start, start));
    return segments;
  }
  segments.reserve(3);
  enum Part { kBefore, kData, kAfter };
  for (const Part part : {kBefore, kData, kAfter}) {
    const Index first = cuts[part], length = cuts[part + 1] - first;
    if (length == 0) continue;
    if (part == kData) {
      const Run data{0, 1, size};
      segments.push_back(Segment::of_cycle(first - start, length, first, &data, 1));
      continue;
    }
    // A cycle gives depths from the edge, outwards. A segment needs positions, from left to right.
    const Cycle* cycle = cycles[part == kAfter];
    const Index count = cycle ? Index(cycle->runs.size()) : 0;
    Run runs[kMaxRuns];
    Index period = 0, phase = 0;
    for (Index i = 0; i < count; ++i) {
      const auto [depth, step, span] = cycle->runs[i].on(size);
      if (part == kBefore) runs[count - 1 - i] = {depth + step * (span - 1), -step, span};
      if (part == kAfter) runs[i] = {size - 1 - depth, -step, span};
      period += span;
    }
    if (cycle) {
      phase = part == kBefore ? period - 1 - (-first - 1) % period : (first - size) % period;
      most_reads = std::max(most_reads, divided_up(length * count, period));
    }
    segments.push_back(Segment::of_cycle(first - start, length, phase, runs, count));
  }
  return segments;
}

}  // namespace

void BoxJob::run(const Buffer& given, const Buffer& target, std::string_view fill,
                 nanobind::handle find_team) const {
  const Index bytes = sum ? sum->bytes : copy->bytes;
  const Team team = team_for(bytes, find_team);
  if (sum) {
    char* sums = target.data(sum->geometry.source);
    const char* gradient = given.data(sum->geometry.padded);
    return without_gil_if_large(bytes, [&] { sum->run(sums, gradient, team); });
  }
  const Extent read = copy->geometry.source;
  const char* source = given.data({read.low + offset, read.high + offset}) + offset;
  char* padded = target.data(copy->geometry.padded);
  without_gil_if_large(bytes, [&] { copy->run(source, padded, fill, team); });
}

BoxJob BoxJobs::find(const CopiedBox& box, const Buffer& given, const Buffer& target,
                     const int* order, Index item, int format) {
  Index rows = 1;
  for (int i = 0; i < box.rank - 1; ++i) rows = checked_product(rows, target.shape[order[i]]);
  if (rows < kMinKeptRows) return make(box, given, target, order, item, format);

  // The key: the item and the format, and for each axis its size, strides, widths and cycles.
  Index numbers[2 + 7 * kMaxBoxRank] = {item, format};
  Index* end = numbers + 2;
  for (int i = 0; i < box.rank; ++i) {
    const int a = order[i];
    const Box::Axis& axis = box.axes[a];
    for (const Index number : {axis.size, given.strides[a], target.strides[a]}) *end++ = number;
    for (const int side : {0, 1}) {
      *end++ = axis.widths[side];
      *end++ = Index(reinterpret_cast<std::intptr_t>(box.cycles[a][side]));
    }
  }
  key_.assign(reinterpret_cast<const char*>(numbers), (end - numbers) * sizeof(Index));
  auto found = kept_.find(key_);
  BoxJob made;
  if (found == kept_.end()) {
    made = make(box, given, target, order, item, format);
    if (is_repeated(std::hash<std::string>()(key_))) {
      if (kept_.size() >= kMaxKept) kept_.clear();
      found = kept_.emplace(key_, made).first;
    }
  }
  BoxJob& job = found == kept_.end() ? made : found->second;
  if (job.copy && job.rows_before_tables >= 0) {
    job.rows_before_tables -= job.copy->rows;
    if (job.rows_before_tables < 0) job.copy = job.copy->with_tables();
  }
  return job;
}

// Only a job that comes twice is kept. The many small blocks of jobs that never return would
// fragment the heap, so that each result lay in memory that is not in cache.
bool BoxJobs::is_repeated(size_t hash) {
  if (std::count(seen_, seen_ + kMaxSeen, hash)) return true;
  seen_[misses_++ % kMaxSeen] = hash;
  return false;
}

BoxJob BoxJobs::make(const CopiedBox& box, const Buffer& given, const Buffer& target,
                     const int* order, Index item, int format) const {
  const bool is_sum = format != kNoSums && !box.only_fills();
  // The adjoint of a constant border crops what was padded, and pads what was cropped.
  const Index sign = format != kNoSums && !is_sum ? -1 : 1;
  const Buffer &source = is_sum ? target : given, &padded = is_sum ? given : target;
  std::vector<Axis> axes;
  axes.reserve(box.rank);
  double addends = 1;
  for (int i = 0; i < box.rank; ++i) {
    const int a = order[i];
    const Index* widths = box.axes[a].widths;
    const Box::Axis axis{source.shape[a], {sign * widths[0], sign * widths[1]}, {}};
    Index most_reads = 0;
    axes.push_back({axis.size, axis.padded_size(), source.strides[a], padded.strides[a],
                    segments_of(axis, box.cycles[a], most_reads)});
    addends *= double(1 + most_reads);
  }
  BoxJob job{nullptr, nullptr, 0, rows_before_tables_};
  Geometry geometry = Geometry::merged(std::move(axes), item, is_sum, job.offset);
  if (is_sum) {
    job.sum = std::make_shared<const AdjointSum>(std::move(geometry), Float(format),
                                                 addends > double(long_sum_), kernels_);
  } else {
    job.copy =
        std::make_shared<const Copy>(std::move(geometry), item, kernels_, /*has_tables=*/false);
  }
  return job;
}

}  // namespace anypad
