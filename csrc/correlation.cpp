#include "correlation.h"

#include <atomic>

#include "tile_worker.h"

namespace anypad {
namespace {

// A ring should fit in the second level of the cache, and a band in the first.
constexpr Index kRingBytes = 320 << 10, kBandBytes = 32 << 10, kRowBytes = 8 << 10;
constexpr Index kTileBytes = 256 << 10;
constexpr Index kHalosPerTile = 16;  // A tile's halo is read twice, so a tile is this much thicker.
// The sizes of a result from which its input is unlikely to be in cache, and from which it cannot
// stay there itself. Its stores then bypass the caches, which saves reading it first.
constexpr Index kPrefetchedBytes = 12 << 20, kStreamedBytes = 32 << 20;
constexpr Index kFewTasks = 8, kManyTasks = 256, kPartialSums = 1 << 14;

Index rounded_up(Index a, Index b) { return divided_up(a, b) * b; }

// A length of about `most` or less that cuts `length` evenly, and is a multiple of `unit`.
Index even_part(Index length, Index most, Index unit) {
  const Index parts = divided_up(length, std::max<Index>(most, 1));
  return std::min(length, rounded_up(divided_up(length, parts), unit));
}

}  // namespace

Correlation::Correlation(const Index* code, const Index* end, const Kernels& kernels) {
  Reader reader(code, end);
  const Index is_double = reader.within(0, 1);
  kernels_ = &kernels.filters[is_double];
  float_ = is_double ? 8 : 4;
  parts_ = reader.within(1, 2);
  packet_ = reader.within(1, Extension::kMaxPacket);
  require(packet_ % parts_ == 0, "a cell holds part of a number");
  cell_ = packet_ * float_;
  is_separable_ = reader.within(0, 1);
  passed_in = reader.within(kFirstOperand, 1 << 10);
  result_offset_ = reader.within(-kLimit, kLimit);
  const int rank = int(reader.within(3, kMaxRank + 2));
  for (int a = 0; a < rank; ++a) axes_.push_back(read_axis(reader, rank));
  count_weights();
  measure();
  cut();
}

FilterAxis Correlation::read_axis(Reader& reader, int rank) const {
  const auto any = [&] { return reader.within(-kLimit, kLimit); };
  const auto positive = [&] { return reader.within(1, kLimit); };
  FilterAxis axis{};
  axis.order = any();
  axis.size = positive();
  axis.first = any();
  axis.length = positive();
  axis.stride = any();
  axis.result_stride = any();
  axis.taps = positive();
  axis.dilation = positive();
  axis.first_weight = reader.within(-1, kLimit);
  axis.weight_stride = reader.within(0, kLimit);
  checked_product(axis.taps, axis.dilation);
  const Index end = axis.first + axis.reach();
  const Range spans[] = {{axis.first, std::min<Index>(end, 0)},
                         {std::max(axis.first, axis.size), end}};
  for (const bool is_after : {false, true}) {
    Ghosts& ghosts = axis.sides[is_after];
    ghosts.first = spans[is_after].begin;
    ghosts.count = std::max<Index>(0, spans[is_after].end - ghosts.first);
    ghosts.buffer = -1;
    if (ghosts.count == 0) continue;
    ghosts.buffer = int(reader.within(-1, passed_in - 1));
    const Index runs = reader.within(0, kLimit);
    require(ghosts.buffer >= kFirstOperand || (ghosts.buffer < 0 && runs > 0),
            "ghost cells read the wrong buffer");
    for (int a = 0; runs == 0 && a < rank; ++a) ghosts.strides.push_back(any());
    for (Index i = 0, start = 0; i < runs; ++i) {
      const Index length = reader.within(1, kLimit - start);
      start += length;
      GhostRun run{start, reader.real(), {}};
      for (Index terms = reader.within(0, kLimit); terms > 0; --terms) {
        const GhostRun::Term term{reader.within(0, axis.size - 1), reader.within(-1, 1),
                                  reader.real()};
        const Index last = term.source + term.step * (length - 1);
        require(0 <= last && last < axis.size, "ghost cells read outside their axis");
        if (term.weight != 0) run.terms.push_back(term);
      }
      ghosts.runs.push_back(std::move(run));
    }
  }
  return axis;
}

void Correlation::count_weights() {
  for (size_t a = 0; a < axes_.size(); ++a) {
    const FilterAxis& axis = axes_[a];
    taps_ = checked_product(taps_, axis.taps);
    if (a + 2 < axes_.size()) {
      planes_ = taps_;
      has_ring_ |= !is_separable_ || axis.first_weight >= 0;
    }
    if (is_separable_) {
      require(axis.weight_stride == 0 && (axis.first_weight >= 0 || axis.taps == 1),
              "an axis has no weights of its own");
      weight_count_ = std::max(weight_count_, axis.first_weight + axis.taps);
    } else if (axis.taps == 1 && axis.weight_stride > 0) {
      require(a + 3 < axes_.size() && axis.first >= 0 && kernel_axes_ == int(a),
              "the axes along which the kernel varies must come first");
      ++kernel_axes_;
      kernel_count_ = checked_product(kernel_count_, axis.length);
      weight_count_ += checked_product(axis.first + axis.length - 1, axis.weight_stride);
    } else {
      weight_count_ += checked_product(axis.taps - 1, axis.weight_stride);
    }
  }
}

// Finds the bytes of each buffer that a run touches.
void Correlation::measure() {
  const Extent cell{0, cell_};
  Extent input = cell, result = cell;
  Index written = cell_, separate_taps = 0;
  for (size_t a = 0; a < axes_.size(); ++a) {
    const FilterAxis& axis = axes_[a];
    input.stretch(axis.size, axis.stride);
    checked_product(std::abs(axis.first) + axis.reach() + axis.dilation, axis.stride);
    checked_product(axis.dilation, axis.result_stride);
    result.stretch(axis.length, axis.result_stride);
    written = checked_product(written, axis.length);
    separate_taps += axis.taps;
    for (Ghosts& ghosts : axes_[a].sides) {
      Extent held = ghosts.is_slab() ? cell : Extent{0, item(kInput)};
      bool is_read = ghosts.buffer >= 0;
      for (size_t b = 0; b < ghosts.strides.size(); ++b) {
        const FilterAxis& other = axes_[b];
        Range span{other.first, other.first + other.reach()};
        if (other.order < axis.order) span = other.outside_slabs();
        if (b == a) span = {ghosts.first, ghosts.first + ghosts.count};
        ghosts.box.push_back(span);
        checked_product(other.dilation, ghosts.strides[b]);
        is_read &= span.begin < span.end;
        if (is_read) held.stretch(span.end - span.begin, ghosts.strides[b]);
      }
      if (is_read) needs_.add(ghosts.buffer, 0, held, false);
    }
  }
  needs_.add(kInput, 0, input, false);
  needs_.add(kResult, result_offset_, result, false);
  needs_.all.resize(passed_in);
  const double traffic = written * (1 + (is_separable_ ? separate_taps : taps_) / 16.0);
  bytes = Index(std::min(traffic, double(kLimit)));
  const FilterAxis& cells = axes_.back();
  prefetches_ = written >= kPrefetchedBytes && cells.stride == cell_;
  streams_ = written >= kStreamedBytes && cells.result_stride == cell_ &&
             kernels_->finish_streams &&
             cells.length * cell_ >= 8 * kWidestVector;  // The ends of a row stream slowly.
}

Needs::Need Correlation::need(size_t buffer, Goal goal) const {
  const bool is_gradient = goal == Goal::kWeightGradient;
  if (buffer == kWeights) {
    const Index weight = is_gradient ? 8 : float_ * (goal == Goal::kResultOfComplexWeights ? 2 : 1);
    return {{0, checked_product(weight_count_, weight)}, true, is_gradient};
  }
  Needs::Need found = needs_.all[buffer];
  found.is_written = buffer == kResult && !is_gradient;
  return found;
}

// Cuts the result into tiles. The cut ignores the number of threads, so sums do too.
void Correlation::cut() {
  const int z = int(axes_.size()) - 3, y = z + 1, x = z + 2;
  const auto cut_in_phases = [&](int a, Index most) {
    const FilterAxis& axis = axes_[a];
    const Index count = divided_up(axis.length, axis.dilation);
    const Index length = even_part(count, most, a == y ? kBlockRows : 1);
    cuts_[a] = {length, divided_up(count, length), std::min(axis.dilation, axis.length)};
    tasks_ = 1;
    for (const Cut& cut : cuts_) tasks_ = checked_product(tasks_, cut.tiles * cut.phases);
    return length;
  };
  for (const FilterAxis& axis : axes_) cuts_.push_back({1, axis.length, 1});

  const FilterAxis& cells = axes_[x];
  const Index halo = axes_[y].taps - 1;
  const Index row =
      std::min(kRowBytes, kRingBytes / checked_product(planes_, 2 * halo + kBlockRows)) / cell_;
  // Taps that lie far apart each get a part of the row, and the cells between them are not read.
  const bool is_sparse =
      cells.dilation >= 64 && cells.span() > std::min(row, cells.taps * cells.length);
  const Index width =
      even_part(cells.length, is_sparse ? row / cells.taps : std::max(row, cells.span()), 64);
  cuts_[x] = {width, divided_up(cells.length, width), 1};
  between_taps_ = is_sparse ? std::min(width, cells.dilation) : cells.dilation;
  // An odd number of cache lines, so that the rows fall in different sets of the cache.
  const Index row_cells = width + (cells.taps - 1) * between_taps_;
  pitch_ = rounded_up(checked_product(row_cells, cell_), kWidestVector) | kWidestVector;

  const Index row_bytes = width * cell_;
  const Index room = kRingBytes / checked_product(planes_, pitch_) - halo;
  const Index wanted = std::max(kTileBytes / row_bytes, kHalosPerTile * halo);
  const Index height =
      cut_in_phases(y, std::max(std::min(room, wanted), std::min<Index>(halo, 64)));
  plane_bytes_ = checked_product(height + halo, pitch_);
  checked_product(plane_bytes_, 4 * planes_);
  // Reads and writes of main memory overlap better in short turns.
  band_ = rounded_up(divided_up(kBandBytes / (prefetches_ ? 2 : 1), row_bytes), kBlockRows);
  cut_in_phases(z,
                std::max(kTileBytes / (height * row_bytes), kHalosPerTile * (axes_[z].taps - 1)));

  // A small job gets thinner tiles, so that there are some for each thread.
  for (const int a : {z, y}) {
    const Index thinnest = std::max<Index>(8 * (axes_[a].taps - 1), a == y ? 4 * kBlockRows : 1);
    while (tasks_ < std::min(kFewTasks, bytes / kBytesPerThread) &&
           cuts_[a].length >= 2 * thinnest) {
      cut_in_phases(a, divided_up(cuts_[a].length, 2));
    }
  }
}

void Correlation::run(char* const* buffers, Goal goal, Team team) const {
  const bool is_gradient = goal == Goal::kWeightGradient;
  require(!(is_gradient && is_separable_), "a separable filter has no gradient for its weights");
  require(goal != Goal::kResultOfComplexWeights || (parts_ == 2 && !is_separable_),
          "complex weights need complex cells, and one kernel");
  const Extension extension(axes_, float_, parts_, packet_, *kernels_, buffers);
  // A group of tasks shares a worker. For a gradient it keeps to one kernel, and has its own sums.
  const Index sets = is_gradient ? kernel_count_ : 1, each = tasks_ / sets;
  const Index most = std::min(kManyTasks, is_gradient ? kPartialSums / taps_ : kManyTasks);
  const Index share = divided_up(each, divided_up(std::max(most, kFewTasks), sets));
  const Index groups = divided_up(each, share);
  std::vector<TileWorker::Sum> sums(is_gradient ? checked_product(sets * groups, taps_) : 0);
  std::atomic<bool> lacks_memory{false};
  const auto run_group = [&](Index group) {
    try {
      TileWorker worker(*this, extension, buffers, goal);
      const Index first = group % groups * share, end = std::min(each, first + share);
      for (Index task = first; task < end; ++task) worker.run(group / groups * each + task);
      if (is_gradient) worker.report(&sums[group * taps_]);
      if (streams_) kernels_->finish_streams();
    } catch (const std::bad_alloc&) {
      lacks_memory = true;
    }
  };
  parallel_for(sets * groups, bytes, team, std::cref(run_group));
  if (lacks_memory) throw std::bad_alloc();
  for (const auto& [index, sum] : sums) {
    double total;
    std::memcpy(&total, buffers[kWeights] + index * sizeof total, sizeof total);
    total += sum;
    std::memcpy(buffers[kWeights] + index * sizeof total, &total, sizeof total);
  }
}

}  // namespace anypad
