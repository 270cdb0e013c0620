#include "tile_worker.h"

#include <numeric>

namespace anypad {
namespace {

constexpr Index kKeptBytes = 2 << 20;  // The most scratch memory that a thread keeps between calls.
// The planes of the scratch memory. After the rings, a separable filter has one more for each.
enum { kScattered, kHalfSummed, kFirstRing };

Index address_of(const char* pointer) { return reinterpret_cast<std::intptr_t>(pointer); }

}  // namespace

TileWorker::TileWorker(const Correlation& correlation, const Extension& extension,
                       char* const* buffers, Goal goal)
    : correlation_(correlation),
      axes_(correlation.axes_),
      extension_(extension),
      buffers_(buffers),
      goal_(goal),
      z_(int(axes_.size()) - 3),
      y_(z_ + 1),
      x_(z_ + 2),
      tile_(axes_.size()),
      positions_(axes_.size()),
      planes_(correlation.planes_),
      totals_(goal == Goal::kWeightGradient ? correlation.taps_ * kTotalsPerTap : 0) {
  thread_local std::vector<char> kept;  // Fresh pages would cost as much as a small correlation.
  const Index rings = correlation.planes_ / axes_[z_].taps;
  const Index planes = kFirstRing + correlation.planes_ + (correlation.is_separable_ ? rings : 0);
  const Index bytes = planes * correlation.plane_bytes_ + 3 * kWidestVector;
  std::vector<char>& memory = bytes <= kKeptBytes ? kept : own_scratch_;
  if (Index(memory.size()) < bytes) memory.assign(bytes, 0);
  scratch_ = memory.data() + (-address_of(memory.data()) & (kWidestVector - 1));
}

void TileWorker::run(Index task) {
  if (!find_tile(task)) return;
  if (!has_columns_) list_columns();
  const Index depth = axes_[z_].taps, height = tile_[y_].count;
  // Each band of a gradient ends by adding up vectors, so it takes a whole plane at once.
  const Index band = goal_ == Goal::kWeightGradient ? height : correlation_.band_;
  for (Index plane = 0; plane < tile_[z_].count + depth - 1; ++plane) {
    for (Index row = 0; row < height; row += band) {
      const Range rows{row, std::min(height, row + band)};
      read_band(plane, rows);
      if (plane + 1 >= depth) write_band(plane + 1 - depth, rows);
    }
  }
}

void TileWorker::report(Sum* sums) const {
  for (size_t tap = 0; tap < indices_.size(); ++tap) {
    const double* totals = &totals_[tap * kTotalsPerTap];
    sums[tap] = {indices_[tap], std::accumulate(totals, totals + kTotalsPerTap, 0.0)};
  }
}

// False if the task has no windows, as the last tile of a short phase may not.
bool TileWorker::find_tile(Index task) {
  result_ = buffers_[kResult] + correlation_.result_offset_;
  for (int a = x_; a >= 0; --a) {
    const Correlation::Cut& cut = correlation_.cuts_[a];
    const FilterAxis& axis = axes_[a];
    const Index step = a == z_ || a == y_ ? axis.dilation : 1;
    const Index first = task % cut.tiles * cut.length * step + task / cut.tiles % cut.phases;
    task /= cut.tiles * cut.phases;
    if (first >= axis.length) return false;
    has_columns_ &= a >= correlation_.kernel_axes_ || tile_[a].first == axis.first + first;
    tile_[a] = {axis.first + first, step,
                std::min(cut.length, divided_up(axis.length - first, step))};
    result_ += first * axis.result_stride;
  }
  // The centre taps, of which stencils have most, get aligned loads. Streams start at a cache line.
  const Index centre = axes_[x_].taps / 2 * correlation_.between_taps_ * correlation_.cell_;
  lead_ = ((correlation_.streams_ ? address_of(result_) : 0) - centre) &
          (kWidestVector - correlation_.float_);
  return true;
}

void TileWorker::list_columns() {
  const FilterAxis &rows = axes_[y_], &cells = axes_[x_];
  const bool is_gradient = goal_ == Goal::kWeightGradient;
  const bool is_complex = goal_ == Goal::kResultOfComplexWeights;
  const Index apart = correlation_.between_taps_ * correlation_.cell_;
  const auto own_weight = [&](const FilterAxis& axis, Index tap) {
    return correlation_.is_separable_ && axis.first_weight >= 0 ? weight(axis.first_weight + tap)
                                                                : 1;
  };
  has_columns_ = true;
  columns_.clear();
  imaginary_.clear();
  indices_.clear();
  for (Index plane = 0; plane < correlation_.planes_; ++plane) {
    Index first = 0;
    double product = 1;
    for (Index a = z_, rest = plane; a >= 0; --a) {
      const Index tap = a < correlation_.kernel_axes_ ? tile_[a].first : rest % axes_[a].taps;
      first += tap * axes_[a].weight_stride;
      product *= own_weight(axes_[a], tap);
      rest /= axes_[a].taps;
    }
    if (correlation_.is_separable_) add_tap(columns_, plane, 0, product);
    for (Index x = 0; !correlation_.is_separable_ && x < cells.taps; ++x) {
      for (Index y = 0; y < rows.taps; ++y) {
        const Index index = first + y * rows.weight_stride + x * cells.weight_stride;
        const Index offset = y * correlation_.pitch_ + x * apart;
        add_tap(columns_, plane, offset, is_gradient ? 1 : weight(is_complex ? 2 * index : index));
        if (is_complex) add_tap(imaginary_, plane, offset, weight(2 * index + 1));
        if (is_gradient) indices_.push_back(index);
      }
    }
  }
  if (!correlation_.is_separable_) return;
  for (Index y = 0; y < rows.taps; ++y)
    add_tap(down_, 0, y * correlation_.pitch_, own_weight(rows, y));
  for (Index x = 0; x < cells.taps; ++x) add_tap(across_, 0, x * apart, own_weight(cells, x));
}

// The tap joins the last column if it lies just below that.
void TileWorker::add_tap(std::vector<Column>& columns, Index plane, Index offset,
                         double weight) const {
  if (weight == 0 && goal_ != Goal::kResultWithZeroTaps) return;
  const Column* last = columns.empty() ? nullptr : &columns.back();
  if (!last || last->plane != plane || last->length == kLongestColumn ||
      last->offset + last->length * correlation_.pitch_ != offset) {
    columns.push_back({plane, offset, 0, {}});
  }
  Column& column = columns.back();
  char* to = column.weights + column.length * correlation_.float_;
  ++column.length;
  if (correlation_.float_ == sizeof(float)) {
    const float narrow = float(weight);
    std::memcpy(to, &narrow, sizeof narrow);
  } else {
    std::memcpy(to, &weight, sizeof weight);
  }
}

double TileWorker::weight(Index index) const {
  const char* from = buffers_[kWeights] + index * correlation_.float_;
  const auto read = [&](auto number) {
    std::memcpy(&number, from, sizeof number);
    return number;
  };
  return correlation_.float_ == 4 ? read(float()) : read(double());
}

// A kernel of more than three axes has a ring for each tap of the first ones.
char* TileWorker::ring(Index number, Index plane) const {
  return scratch(kFirstRing + number * axes_[z_].taps + plane % axes_[z_].taps);
}

Windows TileWorker::windows(const std::vector<Column>& columns, const char* const* planes,
                            char* result, Index rows, Index cells) const {
  const Column* first = columns.data();
  return {first,  first + columns.size(), planes, correlation_.pitch_,
          result, correlation_.pitch_,    rows,   cells * correlation_.cell_};
}

// Reads what a band of windows needs of a new plane, but for the rows that the last band read.
void TileWorker::read_band(Index plane, Range rows) {
  const Line &down = tile_[y_], &across = tile_[x_];
  const Index pitch = correlation_.pitch_, halo = axes_[y_].taps - 1;
  const Index begin = rows.begin ? rows.begin + halo : 0;
  const Line lines{down.first + begin * down.step, down.step, rows.end + halo - begin};
  const Index apart = correlation_.between_taps_,
              width = across.count + (axes_[x_].taps - 1) * apart;
  const Index parts = apart == axes_[x_].dilation ? 1 : axes_[x_].taps;
  positions_[z_] = tile_[z_].first + plane * tile_[z_].step;
  for (Index number = 0; number * axes_[z_].taps < correlation_.planes_; ++number) {
    for (Index a = z_ - 1, rest = number; a >= 0; --a) {
      positions_[a] = tile_[a].first + rest % axes_[a].taps * axes_[a].dilation;
      rest /= axes_[a].taps;
    }
    char* to = correlation_.is_separable_ ? scratch(kFirstRing + correlation_.planes_ + number)
                                          : ring(number, plane);
    for (Index part = 0; part < parts; ++part) {
      const Line cells{across.first + part * axes_[x_].dilation, 1,
                       parts > 1 ? across.count : width};
      char* start = to + begin * pitch + part * apart * correlation_.cell_;
      extension_.read(positions_.data(), {start, pitch, {lines, cells}});
    }
    if (!correlation_.is_separable_) continue;
    const char *read = to + rows.begin * pitch, *half = scratch(kHalfSummed);
    const Index count = rows.end - rows.begin;
    correlation_.kernels_->sum(windows(down_, &read, scratch(kHalfSummed), count, width));
    if (!correlation_.has_ring_) continue;
    char* sums = ring(number, plane) + rows.begin * pitch;
    correlation_.kernels_->sum(windows(across_, &half, sums, count, across.count));
  }
}

// Adds i times the sums of the weights' imaginary parts to those of their real parts.
void TileWorker::add_imaginary(Windows real) const {
  const Index part = correlation_.float_, pitch = correlation_.pitch_,
              numbers = real.bytes / (2 * part);
  char* sums = scratch(kHalfSummed);
  correlation_.kernels_->sum(windows(imaginary_, real.planes, sums, real.rows, tile_[x_].count));
  for (const Index to : {Index{0}, part}) {
    const Move move{sums + part - to, pitch,   2 * part, real.result + to, pitch, 2 * part,
                    real.rows,        numbers, 1};
    correlation_.kernels_->move[true](move, to ? 1 : -1);
  }
}

void TileWorker::write_band(Index plane, Range rows) {
  const Line &deep = tile_[z_], &down = tile_[y_];
  const Index pitch = correlation_.pitch_, count = rows.end - rows.begin, width = tile_[x_].count;
  const Index depth = axes_[z_].taps, cell = correlation_.cell_;
  for (Index number = 0; number * depth < correlation_.planes_; ++number) {
    for (Index tap = 0; tap < depth; ++tap) {
      planes_[number * depth + tap] = correlation_.has_ring_
                                          ? ring(number, plane + tap) + rows.begin * pitch
                                          : scratch(kHalfSummed);
    }
  }
  const Index to_row = axes_[y_].result_stride * down.step, to_cell = axes_[x_].result_stride;
  char* result = result_ + plane * deep.step * axes_[z_].result_stride + rows.begin * to_row;
  // A result passes through scratch if its cells lie apart, or are made in two parts.
  char* dense = to_cell == cell && imaginary_.empty() ? result : scratch(kScattered);
  Windows all =
      windows(correlation_.has_ring_ ? columns_ : across_, planes_.data(), dense, count, width);
  if (dense == result) all.result_pitch = to_row;
  const auto move = correlation_.kernels_->move[false];
  if (goal_ == Goal::kWeightGradient) {
    if (dense != result)
      move({result, to_row, to_cell, dense, pitch, cell, count, width, correlation_.packet_}, 1);
    return correlation_.kernels_->multiply(all, totals_.data());
  }
  if (correlation_
          .prefetches_) {  // The next band lies below this one, or at the top of the next plane.
    const bool is_last = rows.end == down.count && plane + 1 < deep.count;
    all.ahead = address_of(buffers_[kInput]);
    for (int a = 0; a <= x_; ++a) all.ahead += tile_[a].first * axes_[a].stride;
    all.ahead_pitch = down.step * axes_[y_].stride;
    all.ahead += (is_last ? plane + depth : plane + depth - 1) * deep.step * axes_[z_].stride;
    all.ahead += (is_last ? 0 : rows.end + axes_[y_].taps - 1) * all.ahead_pitch;
  }
  all.streams = correlation_.streams_ && dense == result;
  correlation_.kernels_->sum(all);
  if (!imaginary_.empty()) add_imaginary(all);
  if (dense != result)
    move({dense, pitch, cell, result, to_row, to_cell, count, width, correlation_.packet_}, 1);
}

}  // namespace anypad
