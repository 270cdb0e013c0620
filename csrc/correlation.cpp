#include "correlation.h"

#include <atomic>
#include <numeric>

namespace anypad {
namespace {

Index knob(const char* name, Index usual) { const char* s = getenv(name); return s ? atol(s) : usual; }
#define kRowBytes knob("ROW", 8 << 10)
#define kRingBytes knob("RING", 192 << 10)
#define kBandBytes knob("BAND", 8 << 10)
#define kTileBytes knob("TILE", 256 << 10)
#define kHaloShare knob("HALO", 16)
constexpr Index kFewTasks = 8;
constexpr Index kKeptBytes = 4 << 20;  // The most scratch memory that a thread keeps between calls.
constexpr Index kPartialSums = 1 << 14;

Index divided_up(Index a, Index b) { return (a + b - 1) / b; }
Index rounded_up(Index a, Index b) { return divided_up(a, b) * b; }

// A length of at most about `most` that cuts `length` evenly, and is a multiple of `unit`.
Index even_part(Index length, Index most, Index unit = 1) {
  const Index parts = divided_up(length, std::max<Index>(most, 1));
  return std::min(length, rounded_up(divided_up(length, parts), unit));
}

// Scratch memory at a cache line. It is kept, since fresh pages cost as much as a small job.
class Scratch {
 public:
  explicit Scratch(Index bytes) {
    thread_local std::vector<char> kept;
    std::vector<char>& memory = bytes <= kKeptBytes ? kept : own_;
    if (Index(memory.size()) < bytes + kWidestVector) memory.assign(bytes + kWidestVector, 0);
    data = memory.data() + -reinterpret_cast<std::uintptr_t>(memory.data()) % kWidestVector;
  }

  char* data;

 private:
  std::vector<char> own_;
};

}  // namespace

Correlation::Correlation(const Index* code, const Index* end, const Kernels& kernels) {
  Reader reader(code, end);
  const Index is_double = reader.within(0, 1);
  kernels_ = &kernels.filters[is_double];
  float_ = is_double ? 8 : 4;
  parts_ = reader.within(1, 2);
  packet_ = reader.within(1, Extension::kMaxPacket);
  require(packet_ % parts_ == 0, "a cell holds part of a number");
  is_separable_ = reader.within(0, 1);
  passed_in = reader.within(kFirstOperand, 1 << 10);
  result_offset_ = reader.within(-kLimit, kLimit);
  const int rank = int(reader.within(3, kMaxRank + 2));
  for (int a = 0; a < rank; ++a) axes_.push_back(read_axis(reader, rank));
  is_flat_ = is_separable_ && std::all_of(axes_.begin(), axes_.end() - 2, [](const FilterAxis& axis) { return axis.first_weight < 0; });
  pf_ = knob("PF", 3); dist_ = knob("DIST", 0);
  measure();
  cut();
}

FilterAxis Correlation::read_axis(Reader& reader, int rank) const {
  const auto any = [&] { return reader.within(-kLimit, kLimit); };
  const auto positive = [&] { return reader.within(1, kLimit); };
  FilterAxis axis{any(), positive(), any(),      positive(),
                  any(), any(),      positive(), positive(),
                  reader.within(-1, kLimit),     reader.within(0, kLimit), {}};
  checked_product(axis.taps, axis.dilation);
  const Index end = axis.first + axis.reach();
  const Range spans[] = {{axis.first, std::min<Index>(end, 0)}, {std::max(axis.first, axis.size), end}};
  for (const bool is_after : {false, true}) {
    Ghosts& ghosts = axis.sides[is_after];
    ghosts.first = spans[is_after].begin;
    ghosts.count = std::max<Index>(0, spans[is_after].end - ghosts.first);
    ghosts.buffer = ghosts.count ? int(reader.within(-1, passed_in - 1)) : -1;
    ghosts.terms = ghosts.count ? reader.within(-1, kLimit) : 0;
    require(ghosts.buffer >= kFirstOperand || (ghosts.buffer < 0 && ghosts.terms >= 0),
            "ghost cells read the wrong buffer");
    for (int a = 0; ghosts.terms < 0 && a < rank; ++a) ghosts.strides.push_back(any());
    for (Index i = 0; ghosts.terms >= 0 && i < ghosts.count; ++i) {
      ghosts.shares.push_back(reader.real());
      for (Index term = 0; term < ghosts.terms; ++term) {
        ghosts.sources.push_back(reader.within(0, axis.size - 1));
        ghosts.weights.push_back(reader.real());
      }
    }
  }
  return axis;
}

// Finds the bytes of each buffer that a run touches, and counts the kernels and their taps.
void Correlation::measure() {
  const Extent cell{0, packet_ * float_};
  Extent input = cell, result = cell;
  Index cells = packet_, work = 0;
  for (size_t a = 0; a < axes_.size(); ++a) {
    const FilterAxis& axis = axes_[a];
    input.stretch(axis.size, axis.stride);
    result.stretch(axis.length, axis.result_stride);
    cells = checked_product(cells, axis.length);
    taps_ = checked_product(taps_, axis.taps);
    work += axis.taps;
    if (a + 2 < axes_.size()) planes_ = taps_;
    if (is_separable_) {
      require(axis.first_weight >= 0 || axis.taps == 1, "an axis has no weights");
      weights_ = std::max(weights_, axis.first_weight + axis.taps);
    } else if (axis.taps == 1 && axis.weight_stride > 0) {
      require(a + 3 < axes_.size() && axis.first >= 0 && (a == 0 || kernel_axes_ == int(a)),
              "the axes along which the kernel varies must come first");
      kernel_axes_ = int(a) + 1;
      kernel_count_ = checked_product(kernel_count_, axis.length);
      weights_ += checked_product(axis.first + axis.length - 1, axis.weight_stride);
    } else {
      weights_ += checked_product(axis.taps - 1, axis.weight_stride);
    }
    for (const Ghosts& ghosts : axis.sides) {
      Extent held = ghosts.is_slab() ? cell : Extent{0, item(kInput)};
      for (size_t b = 0; b < ghosts.strides.size(); ++b) {
        held.stretch(b == a ? ghosts.count : axes_[b].reach(), ghosts.strides[b]);
      }
      if (ghosts.buffer >= 0) needs_.add(ghosts.buffer, 0, held, false);
    }
  }
  needs_.add(kInput, 0, input, false);
  needs_.add(kResult, result_offset_, result, false);
  needs_.all.resize(passed_in);
  const double traffic = double(cells) * float_ * (1 + (is_separable_ ? work : taps_) / 16.0);
  streams_ = kernels_->finish_streams && axes_.back().result_stride == packet_ * float_ && cells >= knob("NT", 32 << 20) / float_;
  bytes = Index(std::min(traffic, double(kLimit)));
}

Needs::Need Correlation::need(size_t buffer, Goal goal) const {
  const bool is_gradient = goal == Goal::kWeightGradient;
  if (buffer == kWeights) {
    return {{0, checked_product(weights_, is_gradient ? 8 : float_)}, true, is_gradient};
  }
  Needs::Need found = needs_.all[buffer];
  found.is_written = buffer == kResult && !is_gradient;
  return found;
}

// Cuts the result into tiles whose ring fits in the cache. The cut ignores the number of threads.
void Correlation::cut() {
  const int last = int(axes_.size()) - 1;
  const FilterAxis &planes = axes_[last - 2], &rows = axes_[last - 1], &cells = axes_[last];
  const auto in_phases = [](const FilterAxis& axis, Index most, Index unit = 1) {
    const Index phases = std::min(axis.dilation, axis.length);
    const Index count = divided_up(axis.length, axis.dilation), length = even_part(count, most, unit);
    return Cut{length, divided_up(count, length), phases};
  };
  for (const FilterAxis& axis : axes_) cuts_.push_back({1, axis.length, 1});

  const Index cell = packet_ * float_;
  // The ring must hold a few rows for each row of taps, and the rows must outweigh their halos.
  const Index fewest_rows = checked_product(planes_, 2 * (rows.taps - 1) + kBlockRows);
  const Index widest = std::max({std::min(kRowBytes, kRingBytes / fewest_rows) / cell, cells.span(), Index{64}});
  const Index width = even_part(cells.length, widest, 64);
  cuts_[last] = {width, divided_up(cells.length, width), 1};
  // Align the centre taps, since there are most of them.
  lead_ = (kWidestVector - checked_product(cells.taps / 2 * cells.dilation, cell) % kWidestVector) % kWidestVector;
  pitch_ = rounded_up(checked_product(width + cells.span(), cell), kWidestVector) | kWidestVector;

  const Index room = kRingBytes / checked_product(planes_, pitch_) - (rows.taps - 1);
  const Index wanted = std::max(kTileBytes / (width * cell), kHaloShare * (rows.taps - 1));
  cuts_[last - 1] = in_phases(rows, std::max({std::min(room, wanted), rows.taps, Index{kBlockRows}}), kBlockRows);
  const Index height = cuts_[last - 1].length;
  plane_bytes_ = checked_product(height + rows.taps - 1, pitch_);
  checked_product(plane_bytes_, 4 * planes_);
  band_ = std::min(height, rounded_up(divided_up(kBandBytes, width * cell), kBlockRows));

  const Index deep = std::max(kTileBytes / (height * width * cell), kHaloShare * (planes.taps - 1));
  cuts_[last - 2] = in_phases(planes, deep);
  const auto count_tasks = [&] {
    tasks_ = 1;
    for (const Cut& cut : cuts_) tasks_ = checked_product(tasks_, cut.tiles * cut.phases);
  };
  count_tasks();
  // A small job gets thinner tiles, so that there are some for each thread.
  for (const int a : {last - 2, last - 1}) {
    const Index thinnest = std::max<Index>(4 * (axes_[a].taps - 1), a == last - 1 ? 4 * kBlockRows : 1);
    while (tasks_ < std::min(kFewTasks, bytes / kBytesPerThread) && cuts_[a].length >= 2 * thinnest) {
      cuts_[a] = in_phases(axes_[a], divided_up(cuts_[a].length, 2), a == last - 1 ? kBlockRows : 1);
      count_tasks();
    }
  }
}

// Carries out tasks on one thread, in its own scratch memory.
class Correlation::Worker {
 public:
  Worker(const Correlation& job, const Extension& extension, char* const* buffers, Goal goal)
      : job_(job),
        axes_(job.axes_),
        extension_(extension),
        buffers_(buffers),
        goal_(goal),
        z_(int(axes_.size()) - 3),
        cell_(job.packet_ * job.float_),
        scratch_((job.is_separable_ ? 2 * job.planes_ + 2 : job.planes_ + 1) * job.plane_bytes_ +
                 2 * kWidestVector),
        planes_(job.planes_),
        tile_(axes_.size()),
        positions_(axes_.size()) {
    if (goal == Goal::kWeightGradient) totals_.resize(job.taps_ * kTotalsPerTap);
  }

  void run(Index task) {
    if (!find_tile(task)) return;
    if (!has_columns_) list_columns();
    const FilterAxis& depth = axes_[z_];
    const Index height = tile_[z_ + 1].count, halo = axes_[z_ + 1].taps - 1;
    // The gradient's sums are long, so it takes a whole plane at once.
    const Index band = goal_ == Goal::kWeightGradient ? height : job_.band_;
    for (Index plane = 0; plane < tile_[z_].count + depth.taps - 1; ++plane) {
      const Index output = plane - (depth.taps - 1);
      for (Index i = 0; output >= 0 && i < job_.planes_; ++i) {
        planes_[i] = ring(i / depth.taps, output + i % depth.taps);
      }
      for (Index row = 0; row < height; row += band) {
        const Range rows{row, std::min(height, row + band)};
        look_ahead(plane, rows.end);
        fill_ring(plane, rows, {row ? row + halo : 0, rows.end + halo});
        if (output >= 0) finish(output, rows);
      }
    }
  }

  // Calls visit(weight's index, gradient) for each tap.
  template <class Visit>
  void for_each_total(Visit&& visit) const {
    for (size_t tap = 0; tap < indices_.size(); ++tap) {
      const double* totals = &totals_[tap * kTotalsPerTap];
      visit(tap, indices_[tap], std::accumulate(totals, totals + kTotalsPerTap, 0.0));
    }
  }

 private:
  // Sets `tile_` to the task's windows on each axis. False if it has none.
  bool find_tile(Index task) {
    result_ = buffers_[kResult] + job_.result_offset_;
    for (int a = z_ + 2; a >= 0; --a) {
      const Cut& cut = job_.cuts_[a];
      const Index step = a == z_ || a == z_ + 1 ? axes_[a].dilation : 1;
      const Index first = task % cut.tiles * cut.length * step + task / cut.tiles % cut.phases;
      task /= cut.tiles * cut.phases;
      if (first >= axes_[a].length) return false;
      const Index count = std::min(cut.length, divided_up(axes_[a].length - first, step));
      has_columns_ &= a >= job_.kernel_axes_ || tile_[a].first == axes_[a].first + first;
      tile_[a] = {axes_[a].first + first, step, count};
      result_ += first * axes_[a].result_stride;
    }
    const Index skew = job_.streams_ ? reinterpret_cast<std::uintptr_t>(result_) % kWidestVector / job_.float_ * job_.float_ : 0;
    lead_ = (job_.lead_ + skew) % kWidestVector;
    return true;
  }
  Index lead_;

  double weight(Index index) const {
    const char* at = buffers_[kWeights] + index * job_.float_;
    float narrow;
    double wide;
    std::memcpy(job_.float_ == 4 ? static_cast<void*>(&narrow) : &wide, at, job_.float_);
    return job_.float_ == 4 ? narrow : wide;
  }

  // Adds a tap, to the last column if it lies just below that.
  void add_tap(std::vector<Column>& columns, Index plane, Index offset, double weight) const {
    if (weight == 0 && goal_ == Goal::kResult) return;
    const Column* last = columns.empty() ? nullptr : &columns.back();
    if (!last || last->plane != plane || last->length == kLongestColumn ||
        last->offset + last->length * job_.pitch_ != offset) {
      columns.push_back({plane, offset, 0, {}});
    }
    Column& column = columns.back();
    const float narrow = float(weight);
    std::memcpy(column.weights + column.length++ * job_.float_,
                job_.float_ == 4 ? static_cast<const void*>(&narrow) : &weight, job_.float_);
  }

  void list_columns() {
    const FilterAxis &rows = axes_[z_ + 1], &cells = axes_[z_ + 2];
    has_columns_ = true;
    columns_.clear();
    indices_.clear();
    for (Index plane = 0; plane < job_.planes_; ++plane) {
      Index index = 0;
      double product = 1;
      for (Index a = z_, rest = plane; a >= 0; rest /= axes_[a--].taps) {
        const Index tap = a < job_.kernel_axes_ ? tile_[a].first : rest % axes_[a].taps;
        index += tap * axes_[a].weight_stride;
        if (job_.is_separable_) product *= own_weight(axes_[a], tap);
      }
      if (job_.is_separable_) {
        add_tap(columns_, plane, 0, product);
        continue;
      }
      for (Index x = 0; x < cells.taps; ++x) {
        for (Index y = 0; y < rows.taps; ++y) {
          const Index own = index + y * rows.weight_stride + x * cells.weight_stride;
          const bool is_gradient = goal_ == Goal::kWeightGradient;
          add_tap(columns_, plane, y * job_.pitch_ + x * cells.dilation * cell_, is_gradient ? 1 : weight(own));
          if (is_gradient) indices_.push_back(own);
        }
      }
    }
    for (Index y = 0; job_.is_separable_ && y < rows.taps; ++y) {
      add_tap(down_, 0, y * job_.pitch_, own_weight(rows, y));
    }
    for (Index x = 0; job_.is_separable_ && x < cells.taps; ++x) {
      add_tap(across_, 0, x * cells.dilation * cell_, own_weight(cells, x));
    }
  }

  double own_weight(const FilterAxis& axis, Index tap) const {
    return axis.first_weight < 0 ? 1 : weight(axis.first_weight + tap);
  }

  char* scratch(Index plane) const { return scratch_.data + plane * job_.plane_bytes_ + lead_; }
  // A ring's plane. A kernel of more than three axes has a ring for each tap of the first ones.
  char* ring(Index number, Index plane) const {
    return scratch(1 + number * axes_[z_].taps + plane % axes_[z_].taps);
  }

  // Finds the rows of x and of the result that come after these, in this plane or in the next.
  void look_ahead(Index plane, Index row) {
    const Line &depth = tile_[z_], &down = tile_[z_ + 1];
    row += job_.dist_ * job_.band_;
    plane += row / down.count, row %= down.count;
    Index from = reinterpret_cast<std::intptr_t>(buffers_[kInput]);
    for (int a = 0; a <= z_ + 2; ++a) from += tile_[a].first * axes_[a].stride;
    const Index from_row = down.step * axes_[z_ + 1].stride, to_row = down.step * axes_[z_ + 1].result_stride;
    from += plane * depth.step * axes_[z_].stride + (row + axes_[z_ + 1].taps - 1) * from_row;
    const Index output = plane - (axes_[z_].taps - 1);
    const Index to = reinterpret_cast<std::intptr_t>(result_) + output * depth.step * axes_[z_].result_stride + row * to_row;
    ahead_[0] = {job_.pf_ & 1 ? from : 0, from_row};
    ahead_[1] = {job_.pf_ & 2 && !job_.streams_ ? to : 0, to_row};
  }
  Ahead ahead_[2];

  // Reads rows of a new plane. A separable filter sums them at once, over the plane's two axes.
  void fill_ring(Index plane, Range outputs, Range rows) {
    const Line &down = tile_[z_ + 1], &across = tile_[z_ + 2];
    const Index pitch = job_.pitch_, width = across.count + axes_[z_ + 2].span();
    positions_[z_] = tile_[z_].first + plane * tile_[z_].step;
    for (Index number = 0; number * axes_[z_].taps < job_.planes_; ++number) {
      for (Index a = z_ - 1, rest = number; a >= 0; rest /= axes_[a--].taps) {
        positions_[a] = tile_[a].first + rest % axes_[a].taps * axes_[a].dilation;
      }
      char* to = job_.is_separable_ ? scratch(job_.planes_ + 2 + number) : ring(number, plane);
      const Line lines{down.first + rows.begin * down.step, down.step, rows.end - rows.begin};
      extension_.read(positions_.data(), {to + rows.begin * pitch, pitch, {lines, {across.first, 1, width}}});
      if (!job_.is_separable_) continue;
      char* between = scratch(job_.planes_ + 1);
      const Index count = outputs.end - outputs.begin;
      job_.kernels_->sum(windows(down_, &(from_ = to + outputs.begin * pitch), between, pitch, count, width));
      from_ = between;
      if (!is_flat()) {
        char* sums = ring(number, plane) + outputs.begin * pitch;
        job_.kernels_->sum(windows(across_, &from_, sums, pitch, count, across.count));
      }
    }
  }

  // True if a separable filter has no weights for the planes, so that it needs no ring.
  bool is_flat() const { return job_.is_flat_; }

  Windows windows(const std::vector<Column>& columns, const char* const* planes, char* result,
                  Index result_pitch, Index rows, Index cells) const {
    return {columns.data(), columns.data() + columns.size(), planes, job_.pitch_, result, result_pitch, rows, cells * cell_};
  }

  // Sums the windows of some rows of one plane.
  void finish(Index plane, Range rows) {
    const Index pitch = job_.pitch_, count = rows.end - rows.begin, width = tile_[z_ + 2].count;
    const Index to_row = axes_[z_ + 1].result_stride * tile_[z_ + 1].step;
    const Index to_cell = axes_[z_ + 2].result_stride;
    char* result = result_ + plane * tile_[z_].step * axes_[z_].result_stride + rows.begin * to_row;
    // A result whose cells lie apart passes through scratch.
    const bool is_dense = to_cell == cell_;
    char* const dense = is_dense ? result : scratch_.data;
    Windows all = windows(is_flat() ? across_ : columns_, is_flat() ? &from_ : planes_.data(), dense,
                                is_dense ? to_row : pitch, count, width);
    const auto move = job_.kernels_->move[false];
    if (goal_ == Goal::kWeightGradient) {
      if (!is_dense) move({result, to_row, to_cell, dense, pitch, cell_, count, width, job_.packet_}, 1);
      return job_.kernels_->multiply(all, totals_.data());
    }
    std::copy_n(ahead_, 2, all.ahead);
    all.streams = job_.streams_;
    job_.kernels_->sum(all);
    if (!is_dense) move({dense, pitch, cell_, result, to_row, to_cell, count, width, job_.packet_}, 1);
    for (const char*& at : planes_) at += count * pitch;
  }

  const Correlation& job_;
  const std::vector<FilterAxis>& axes_;
  const Extension& extension_;
  char* const* const buffers_;
  const Goal goal_;
  const int z_;
  const Index cell_;
  const Scratch scratch_;
  std::vector<const char*> planes_;
  const char* from_ = nullptr;
  std::vector<Line> tile_;
  std::vector<Index> positions_, indices_;
  char* result_ = nullptr;
  bool has_columns_ = false;
  std::vector<Column> columns_, down_, across_;
  std::vector<double> totals_;
};

void Correlation::run(char* const* buffers, Goal goal, Team team) const {
  const bool is_gradient = goal == Goal::kWeightGradient;
  require(!(is_gradient && is_separable_), "a separable filter has no gradient for its weights");
  const Extension extension(axes_, float_, parts_, packet_, *kernels_, buffers);
  // A group of tasks shares a worker. For a gradient it has one kernel, and sums of its own.
  const Index sets = is_gradient ? kernel_count_ : 1, each = tasks_ / sets;
  const Index most = is_gradient ? kPartialSums / sets / std::max<Index>(taps_, 64) : 256;
  const Index parts = std::clamp<Index>(most, std::min(each, divided_up(kFewTasks, sets)), each), share = divided_up(each, parts);
  const Index groups = divided_up(each, share);
  std::vector<std::pair<Index, double>> sums(is_gradient ? checked_product(sets * groups, taps_) : 0);
  std::atomic<bool> lacks_memory{false};
  const auto run_group = [&](Index group) {
    try {
      Worker worker(*this, extension, buffers, goal);
      const Index first = group % groups * share;
      for (Index task = first; task < std::min(each, first + share); ++task) {
        worker.run(group / groups * each + task);
      }
      if (streams_) kernels_->finish_streams();
      worker.for_each_total([&](Index tap, Index index, double sum) { sums[group * taps_ + tap] = {index, sum}; });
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
