#include "program.h"

#include <utility>

#include "reader.h"

namespace anypad {
namespace {

constexpr Index kMaxBuffers = 1 << 20, kMaxCount = 64;
// The widest border that a sweep copies. A wider one repays setting up a Copy.
constexpr Index kThin = 16;
constexpr Index kSlicesPerThread = 4;  // With fewer, the threads share each slice instead.

// Parses a program's jobs.
class JobReader : public Reader {
 public:
  using Reader::Reader;

  Job job() {
    Job job{Kind(within(0, int(Kind::kSlices))), within(0, 1) == 1, int(within(-1, kMaxRank)),
            any()};
    job.lengths.resize(within(job.axis + 1, kMaxRank - 1));
    for (Index& length : job.lengths) length = within(0, kLimit);
    job.views.resize(within(2, kMaxCount));
    for (View& view : job.views) {
      view.buffer = int(within(-1, kMaxBuffers)) + 1;
      view.offset = within(-kLimit, kLimit);
      view.axes.reserve(job.lengths.size());
      for (const Index length : job.lengths) view.axes.push_back(axis(length));
    }
    return job;
  }

 private:
  // An empty box may lie anywhere, so `first` is checked only when it is used.
  ViewAxis axis(Index length) {
    ViewAxis axis{within(-kLimit, kLimit), within(0, kLimit), any(), {}};
    const Index count = within(0, kMaxCount);
    axis.segments.reserve(count);
    Index start = 0;
    for (Index i = 0; i < count; ++i) {
      Segment found = segment(start);
      start += found.length;
      if (found.length > 0) axis.segments.push_back(std::move(found));
    }
    require(count == 0 || start == length, "the segments do not cover their axis");
    return axis;
  }

  Segment segment(Index start) {
    const Index length = within(0, kLimit), phase = within(0, kLimit);
    Run runs[kMaxCount];
    const Index count = within(0, kMaxCount);
    for (Index i = 0; i < count; ++i) {
      runs[i] = {within(-kLimit, kLimit), within(-1, 1), within(0, kLimit)};
    }
    return Segment::of_cycle(start, length, phase, runs, count);
  }
};

// The geometry of a copy from `source`, which may have segments, to `padded`, which has none.
Geometry geometry_of(const Job& job, View& source, View& padded, Index item, bool is_whole) {
  std::vector<Axis> axes;
  axes.reserve(job.lengths.size());
  for (size_t a = 0; a < job.lengths.size(); ++a) {
    ViewAxis &from = source.axes[a], &to = padded.axes[a];
    require(to.segments.empty(), "only one view may have segments");
    padded.offset += checked_product(to.first, to.stride);
    Axis axis{from.size, job.lengths[a], from.stride, to.stride, std::move(from.segments)};
    if (axis.segments.empty()) {
      axis.segments.push_back(
          Segment::straight(0, axis.padded_size, checked_product(from.first, 1)));
    }
    axes.push_back(std::move(axis));
  }
  return Geometry::merged(std::move(axes), item, is_whole, source.offset);
}

}  // namespace

Program::Program(const Index* code, const Index* end, std::shared_ptr<const std::string> given,
                 const Kernels& kernels)
    : constants(std::move(given)), kernels_(kernels) {
  JobReader reader(code, end);
  item_ = reader.within(1, kLimit);
  const int format = int(reader.within(-1, int(Float::kFloat64)));
  passed_in = reader.within(0, kMaxBuffers);
  const Index rows_before_tables = reader.within(0, kLimit);
  needs.all.resize(passed_in + 1);

  bool can_join = false;
  while (!reader.is_done()) {
    Job job = reader.job();
    if (job.kind == Kind::kSlices) {
      slices_ = std::move(job);
      continue;
    }
    can_join &= job.joins;
    if (std::count(job.lengths.begin(), job.lengths.end(), 0)) continue;
    const bool is_thin = job.axis >= 0 && job.lengths[job.axis] <= kThin && job.views.size() == 2 &&
                         job.lengths.size() <= Sweep::kMaxAxes;
    const auto has_few_runs = [&](const ViewAxis& axis) {
      return axis.segments.empty() || (axis.segments.size() == 1 &&
                                       axis.segments[0].length <= kThin * axis.segments[0].period);
    };
    const auto& read = job.views[1].axes;
    if (job.kind == Kind::kAdjointSum) {
      add_sum(job, format);
    } else if (job.kind == Kind::kCopy &&
               !(is_thin && std::all_of(read.begin(), read.end(), has_few_runs))) {
      add_copy(job, rows_before_tables);
    } else {
      Sweep* sweep = can_join ? std::get_if<Sweep>(&passes_.back()) : nullptr;
      if (!sweep || !sweep->can_add(job)) {
        sweep = &std::get<Sweep>(passes_.emplace_back(Sweep(item_, format, kernels)));
      }
      bytes -= sweep->bytes;
      sweep->add(job, needs);
      bytes += sweep->bytes;
    }
    can_join = true;
  }

  if (!slices_.views.empty()) repeat_over_slices();
  const Needs::Need& own = needs.all[0];
  require(Index(constants->size()) >= item_ && !own.is_written &&
              (!own.is_used || Extent{0, Index(constants->size())}.holds(own.extent)),
          "the job reaches outside its constants");
  for (size_t buffer = passed_in + 1; buffer < needs.all.size(); ++buffer) {
    require(!needs.all[buffer].is_used || needs.all[buffer].extent.low >= 0,
            "the job reaches outside its scratch");
  }
}

void Program::repeat_over_slices() {
  require(needs.all.size() <= kMaxCount + 1, "too many buffers for slices");
  for (const Index length : slices_.lengths) slice_count_ = checked_product(slice_count_, length);
  require(slice_count_ > 0, "there are no slices");
  bytes = checked_product(bytes, slice_count_);
  for (const View& view : slices_.views) {
    require(size_t(view.buffer) < needs.all.size(), "slices move a buffer that is not there");
    for (size_t a = 0; a < view.axes.size(); ++a) {
      needs.all[view.buffer].extent.stretch(slices_.lengths[a], view.axes[a].stride);
    }
  }
}

void Program::add_copy(Job& job, Index rows_before_tables) {
  require(job.views.size() <= 3, "the wrong number of views");
  View &target = job.views[0], &source = job.views[1];
  Geometry geometry = geometry_of(job, source, target, item_, false);
  Place fill{0, 0};
  if (job.views.size() == 3) fill = {job.views[2].buffer, job.views[2].offset};
  needs.add(source.buffer, source.offset, geometry.source, false);
  needs.add(target.buffer, target.offset, geometry.padded, true);
  needs.add(fill.buffer, fill.offset, {0, item_}, false);
  auto copy = std::make_shared<const Copy>(std::move(geometry), item_, kernels_, false);
  bytes += copy->bytes;
  passes_.emplace_back(CopyPass{std::move(copy),
                                {source.buffer, source.offset},
                                {target.buffer, target.offset},
                                fill,
                                rows_before_tables});
}

// Recipes change the order of additions. So that every run gives the same bits, an adjoint sum has
// its tables from the start or never.
void Program::add_sum(Job& job, int format) {
  require(job.views.size() == 2 && format >= 0, "it cannot sum these views");
  View &sums = job.views[0], &gradient = job.views[1];
  Geometry geometry = geometry_of(job, sums, gradient, item_, true);
  needs.add(sums.buffer, sums.offset, geometry.source, true);
  needs.add(gradient.buffer, gradient.offset, geometry.padded, false);
  auto sum = std::make_shared<const AdjointSum>(std::move(geometry), Float(format),
                                                job.parameter != 0, kernels_);
  bytes += sum->bytes;
  passes_.emplace_back(
      SumPass{std::move(sum), {sums.buffer, sums.offset}, {gradient.buffer, gradient.offset}});
}

std::vector<std::shared_ptr<const Copy>> Program::count_run() {
  std::vector<std::shared_ptr<const Copy>> copies;
  for (Pass& pass : passes_) {
    CopyPass* copy = std::get_if<CopyPass>(&pass);
    if (!copy) continue;
    const Index rows = copy->job->rows * slice_count_;
    if (copy->rows_before_tables >= 0 && (copy->rows_before_tables -= rows) < 0) {
      copy->job = std::make_shared<const Copy>(copy->job->geometry, item_, kernels_, true);
    }
    copies.push_back(copy->job);
  }
  return copies;
}

void Program::run(char* const* buffers, const std::vector<std::shared_ptr<const Copy>>& copies,
                  Team team) const {
  if (slice_count_ == 1) return run_passes(buffers, copies, team);
  const bool has_enough = slice_count_ >= kSlicesPerThread * team.threads;
  const auto run_slice = [&](Index slice) {
    char* moved[kMaxCount + 1];
    std::copy_n(buffers, needs.all.size(), moved);
    for (size_t a = slices_.lengths.size(); a-- > 0; slice /= slices_.lengths[a]) {
      for (const View& view : slices_.views) {
        char*& at = moved[view.buffer];
        if (at) at += slice % slices_.lengths[a] * view.axes[a].stride;
      }
    }
    run_passes(moved, copies, has_enough ? Team{1, false} : team);
  };
  parallel_for(slice_count_, bytes, has_enough ? team : Team{1, false}, std::cref(run_slice));
}

void Program::run_passes(char* const* buffers,
                         const std::vector<std::shared_ptr<const Copy>>& copies, Team team) const {
  auto next_copy = copies.begin();
  for (const Pass& pass : passes_) {
    if (const CopyPass* copy = std::get_if<CopyPass>(&pass)) {
      (*next_copy++)
          ->run(copy->source.in(buffers), copy->target.in(buffers),
                {copy->fill.in(buffers), size_t(item_)}, team);
    } else if (const SumPass* sum = std::get_if<SumPass>(&pass)) {
      sum->job->run(sum->sums.in(buffers), sum->gradient.in(buffers), team);
    } else {
      std::get<Sweep>(pass).run(buffers, team);
    }
  }
}

}  // namespace anypad
