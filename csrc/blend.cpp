#include "blend.h"

#include <cstdlib>

#include "vector.h"

namespace anypad {
namespace {

constexpr size_t kMaxTerms = 3;
constexpr Index kTileLines = 128;

// One cell of many lines. Running across the lines keeps the weights in registers, which wins
// on thin borders, where a loop along each line would end as soon as it began.
template <class T, size_t kTerms>
void blend(char* line, Index stride, Index count, const Blend::Cell& cell, T constant) {
  Index offsets[kTerms];
  T weights[kTerms];
  for (size_t t = 0; t < kTerms; ++t) {
    offsets[t] = cell.terms[t].offset;
    weights[t] = T(cell.terms[t].weight);
  }
  const Index to = cell.offset;
  const auto blend_line = [&](char* at) {
    T sum = weights[0] * load<T>(at + offsets[0]);
    for (size_t t = 1; t < kTerms; ++t) sum += weights[t] * load<T>(at + offsets[t]);
    store<T>(at + to, sum + constant);
  };
  if (stride == sizeof(T)) {  // Known at compile time, so that the loop is vectorised.
    for (Index i = 0; i < count; ++i) blend_line(line + i * sizeof(T));
  } else {
    for (Index i = 0; i < count; ++i) blend_line(line + i * stride);
  }
}

}  // namespace

Blend::Blend(std::vector<Loop> loops, std::vector<Cell> cells, Float format)
    : loops_(std::move(loops)), cells_(std::move(cells)), is_double_(format == Float::kFloat64) {
  require(is_double_ || format == Float::kFloat32, "only float32 and float64 can be blended");
  require(!loops_.empty() && loops_.size() <= kMaxRank && !cells_.empty(), "bad rank or no cells");
  const Index item = is_double_ ? 8 : 4;
  extent = {0, 0};
  const auto reach = [&](Index offset) {
    extent = {std::min(extent.low, checked_product(offset, 1)),
              std::max(extent.high, checked_product(offset, 1) + item)};
  };
  for (const Cell& cell : cells_) {
    require(!cell.terms.empty() && cell.terms.size() <= kMaxTerms, "a cell has one to three terms");
    reach(cell.offset);
    for (const Term& term : cell.terms) reach(term.offset);
  }
  std::vector<Index> sizes;
  for (const Loop& loop : loops_) {
    extent.stretch(loop.size, loop.stride);
    sizes.push_back(loop.size);
  }
  bytes = Index(cells_.size()) * std::clamp<Index>(std::abs(loops_.back().stride), item, 32);
  for (int level = int(sizes.size()) - 1; level >= 0; --level) {
    if (bytes <= kTaskBytes || level == int(sizes.size()) - 1)
      tasks_ = Tasks(sizes, level, kTaskBytes / bytes + 1);
    bytes = checked_product(bytes, sizes[level]);
  }
}

template <class T>
void Blend::descend(size_t level, char* line, const Range* box, Fills fills) const {
  const Index stride = loops_[level].stride;
  const Range range = box[level];
  if (level + 1 < loops_.size()) {
    for (Index i = range.begin; i < range.end; ++i)
      descend<T>(level + 1, line + i * stride, box, fills);
    return;
  }
  // The cells of a line share cache lines, so a few lines are finished while those are at hand.
  const Index tile = stride == sizeof(T) ? range.end - range.begin : kTileLines;
  for (Index first = range.begin; first < range.end; first += tile) {
    for (const Cell& cell : cells_) {
      // Adding -0.0 changes nothing, not even the sign of a zero.
      const T constant = cell.share == 0 ? T(-0.0) : T(cell.share) * T(fills[cell.second_fill]);
      static constexpr std::array kernels{blend<T, 1>, blend<T, 2>, blend<T, 3>};
      kernels[cell.terms.size() - 1](line + first * stride, stride,
                                     std::min(tile, range.end - first), cell, constant);
    }
  }
}

void Blend::run(char* array, Fills fills, Team team) const {
  const auto run_task = [&](Index task) {
    Range box[kMaxRank];
    tasks_.box(task, box);
    is_double_ ? descend<double>(0, array, box, fills) : descend<float>(0, array, box, fills);
  };
  parallel_for(tasks_.count(), bytes, team, std::cref(run_task));
}

}  // namespace anypad
