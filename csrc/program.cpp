#include "program.h"

#include <utility>

#include "reader.h"

namespace anypad {
namespace {

constexpr Index kMaxBuffers = 1 << 20, kMaxCount = 64;
// The widest border that a sweep copies. A wider one repays setting up a Copy.
constexpr Index kThin = 16;
constexpr Index kSlicesPerThread = 4;  // With fewer, the threads share each slice instead.

// Parses a program's steps.
class StepReader : public Reader {
 public:
  using Reader::Reader;

  Step step() {
    Step step;
    step.kind = Kind(within(0, int(Kind::kSlices)));
    step.joins = within(0, 1) == 1;
    step.axis = int(within(-1, kMaxRank));
    step.parameter = any();
    step.lengths.resize(within(step.axis + 1, kMaxRank - 1));
    for (Index& length : step.lengths) length = within(0, kLimit);
    step.views.resize(within(2, kMaxCount));
    for (View& view : step.views) {
      view.buffer = int(within(-1, kMaxBuffers)) + 1;
      view.offset = within(-kLimit, kLimit);
      view.axes.reserve(step.lengths.size());
      for (const Index length : step.lengths) view.axes.push_back(axis(length));
    }
    return step;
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

// True for a copy so thin that it is quickest as part of a sweep.
bool suits_a_sweep(const Step& copy) {
  const bool is_thin = copy.axis >= 0 && copy.lengths[copy.axis] <= kThin &&
                       copy.views.size() == 2 && copy.lengths.size() <= Sweep::kMaxAxes;
  const auto has_few_runs = [](const ViewAxis& axis) {
    if (axis.segments.size() != 1) return axis.segments.empty();
    return axis.segments[0].length <= kThin * axis.segments[0].period;
  };
  const std::vector<ViewAxis>& read = copy.views[1].axes;
  return is_thin && std::all_of(read.begin(), read.end(), has_few_runs);
}

// The geometry of a copy from `source`, which may have segments, to `padded`, which has none.
Geometry geometry_of(const Step& step, View& source, View& padded, Index item, bool is_whole) {
  std::vector<Axis> axes;
  axes.reserve(step.lengths.size());
  for (size_t a = 0; a < step.lengths.size(); ++a) {
    ViewAxis &from = source.axes[a], &to = padded.axes[a];
    require(to.segments.empty(), "only one view may have segments");
    padded.offset += checked_product(to.first, to.stride);
    Axis axis{from.size, step.lengths[a], from.stride, to.stride, std::move(from.segments)};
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
  StepReader reader(code, end);
  item_ = reader.within(1, kLimit);
  const int format = int(reader.within(-1, int(Float::kFloat64)));
  passed_in = reader.within(0, kMaxBuffers);
  const Index rows_before_tables = reader.within(0, kLimit);
  needs.all.resize(passed_in + 1);

  bool can_join = false;
  while (!reader.is_done()) {
    Step step = reader.step();
    if (step.kind == Kind::kSlices) {
      slices_ = std::move(step);
      continue;
    }
    can_join &= step.joins;
    if (std::count(step.lengths.begin(), step.lengths.end(), 0)) continue;
    if (step.kind == Kind::kAdjointSum) {
      add_sum(step, format);
    } else if (step.kind == Kind::kCopy && !suits_a_sweep(step)) {
      add_copy(step, rows_before_tables);
    } else {
      Sweep* sweep = can_join ? std::get_if<Sweep>(&passes_.back()) : nullptr;
      if (!sweep || !sweep->can_add(step)) {
        sweep = &std::get<Sweep>(passes_.emplace_back(Sweep(item_, format, kernels)));
      }
      bytes -= sweep->bytes;
      sweep->add(step, needs);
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

void Program::add_copy(Step& step, Index rows_before_tables) {
  require(step.views.size() <= 3, "the wrong number of views");
  View &target = step.views[0], &source = step.views[1];
  Geometry geometry = geometry_of(step, source, target, item_, /*is_whole=*/false);
  Address fill{0, 0};
  if (step.views.size() == 3) fill = {step.views[2].buffer, step.views[2].offset};
  needs.add(source.buffer, source.offset, geometry.source, false);
  needs.add(target.buffer, target.offset, geometry.padded, true);
  needs.add(fill.buffer, fill.offset, {0, item_}, false);
  auto copy =
      std::make_shared<const Copy>(std::move(geometry), item_, kernels_, /*has_tables=*/false);
  bytes += copy->bytes;
  passes_.emplace_back(CopyPass{std::move(copy),
                                {source.buffer, source.offset},
                                {target.buffer, target.offset},
                                fill,
                                rows_before_tables});
}

// Recipes change the order of additions. So that every run gives the same bits, an adjoint sum has
// its tables from the start or never.
void Program::add_sum(Step& step, int format) {
  require(step.views.size() == 2 && format >= 0, "it cannot sum these views");
  View &sums = step.views[0], &gradient = step.views[1];
  Geometry geometry = geometry_of(step, sums, gradient, item_, /*is_whole=*/true);
  needs.add(sums.buffer, sums.offset, geometry.source, true);
  needs.add(gradient.buffer, gradient.offset, geometry.padded, false);
  auto sum = std::make_shared<const AdjointSum>(std::move(geometry), Float(format),
                                                step.parameter != 0, kernels_);
  bytes += sum->bytes;
  passes_.emplace_back(
      SumPass{std::move(sum), {sums.buffer, sums.offset}, {gradient.buffer, gradient.offset}});
}

std::vector<std::shared_ptr<const Copy>> Program::count_run() {
  std::vector<std::shared_ptr<const Copy>> copies;
  for (Pass& pass : passes_) {
    CopyPass* counted = std::get_if<CopyPass>(&pass);
    if (!counted) continue;
    if (counted->rows_before_tables >= 0) {
      counted->rows_before_tables -= counted->copy->rows * slice_count_;
      if (counted->rows_before_tables < 0) counted->copy = counted->copy->with_tables();
    }
    copies.push_back(counted->copy);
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
      const std::string_view fill(copy->fill.in(buffers), item_);
      (*next_copy)->run(copy->source.in(buffers), copy->target.in(buffers), fill, team);
      ++next_copy;
    } else if (const SumPass* adjoint = std::get_if<SumPass>(&pass)) {
      adjoint->sum->run(adjoint->sums.in(buffers), adjoint->gradient.in(buffers), team);
    } else {
      std::get<Sweep>(pass).run(buffers, team);
    }
  }
}

}  // namespace anypad
