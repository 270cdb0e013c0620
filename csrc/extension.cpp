#include "extension.h"

#include <numeric>

namespace anypad {

Extension::Extension(const std::vector<FilterAxis>& axes, Index item, Index parts, Index packet,
                     const FilterKernels& kernels, char* const* buffers)
    : axes_(axes),
      rows_(int(axes.size()) - 2),
      packet_(packet),
      cell_(packet * item),
      kernels_(kernels),
      buffers_(buffers),
      order_(axes.size()),
      fills_(2 * axes.size() * cell_) {
  std::iota(order_.begin(), order_.end(), 0);
  std::sort(order_.begin(), order_.end(),
            [&](int a, int b) { return axes[a].order < axes[b].order; });
  for (size_t side = 0; side < 2 * axes.size(); ++side) {
    const Ghosts& ghosts = axes[side / 2].sides[side % 2];
    has_slabs_ |= ghosts.is_slab();
    if (ghosts.is_slab() || ghosts.buffer < 0) continue;
    for (Index at = 0; at < cell_; at += parts * item) {
      std::memcpy(&fills_[side * cell_ + at], buffers[ghosts.buffer], parts * item);
    }
  }
}

void Extension::read(const Index* positions, Patch patch) const {
  for (size_t level = 0; has_slabs_ && level < order_.size(); ++level) {
    const int a = order_[level], line = a - rows_;
    const FilterAxis& axis = axes_[a];
    if (line < 0) {
      const bool is_after = positions[a] >= axis.size;
      if ((!is_after && positions[a] >= 0) || !axis.sides[is_after].is_slab()) continue;
      return copy_slab(a, is_after, positions, patch);
    }
    const Line& cells = patch.lines[line];
    const Index begin = axis.sides[0].is_slab() ? cells.before(0) : 0;
    const Index end = axis.sides[1].is_slab() ? cells.before(axis.size) : cells.count;
    if (begin > 0) copy_slab(a, false, positions, part(patch, line, 0, begin));
    if (end < cells.count) {
      copy_slab(a, true, positions, part(patch, line, end, cells.count));
    }
    if (begin == end) return;
    patch = part(patch, line, begin, end);
  }
  add(int(order_.size()) - 1, buffers_[kInput], positions, patch, 1, false);
}

// Sets or adds `weight` times the array as it is once the axes up to `level` have been padded.
// `from` has been moved to the source's place on the later axes.
void Extension::add(int level, const char* from, const Index* positions, const Patch& patch,
                    double weight, bool adds) const {
  for (; level >= 0 && order_[level] < rows_; --level) {
    const int a = order_[level];
    const FilterAxis& axis = axes_[a];
    if (positions[a] < 0 || positions[a] >= axis.size) {
      const auto add_source = [&](Index source, Index, const Patch& same, double w, bool more) {
        add(level - 1, from + source * axis.stride, positions, same, w, more);
      };
      add_ghosts(a, positions[a], patch, weight, adds, add_source);
      return;
    }
    from += positions[a] * axis.stride;
  }
  if (level < 0) {
    const Index row = axes_[rows_].stride * patch.lines[0].step;
    return move(from, row, axes_[rows_ + 1].stride * patch.lines[1].step, patch, weight, adds);
  }

  const int a = order_[level], line = a - rows_;
  const FilterAxis& axis = axes_[a];
  const Line& cells = patch.lines[line];
  const Index begin = cells.before(0), end = cells.before(axis.size);
  if (begin < end) {
    const Patch data = part(patch, line, begin, end);
    add(level - 1, from + data.lines[line].first * axis.stride, positions, data, weight, adds);
  }
  const auto add_source = [&](Index source, Index step, Patch ghosts, double w, bool more) {
    Line& own = ghosts.lines[line];
    own.step = own.count > 1 ? own.step * step : 1;
    // The sources may be in the patch already.
    const Index first = source - cells.first, last = first + (own.count - 1) * own.step;
    if (adds || weight != 1 || cells.step != 1 || std::min(first, last) < begin ||
        std::max(first, last) >= end) {
      return add(level - 1, from + source * axis.stride, positions, ghosts, w, more);
    }
    const Index row = patch.pitch * (line == 0 ? own.step : 1);
    const Index cell = cell_ * (line == 1 ? own.step : 1);
    move(part(patch, line, first, first + 1).to, row, cell, ghosts, w, more);
  };
  for (const Range side : {Range{0, begin}, Range{end, cells.count}}) {
    for (Index i = side.begin; i < side.end;) {
      const Patch rest = part(patch, line, i, side.end);
      i += add_ghosts(a, rest.lines[line].first, rest, weight, adds, add_source);
    }
  }
}

// Writes as much of a patch as the run at a position covers, and returns how far that goes.
template <class AddSource>
Index Extension::add_ghosts(int axis, Index position, const Patch& patch, double weight, bool adds,
                            AddSource&& add_source) const {
  const bool is_after = position >= 0;
  const Ghosts& ghosts = axes_[axis].sides[is_after];
  Index at = position - ghosts.first;
  if (at >= ghosts.runs.back().end) at %= ghosts.runs.back().end;
  const auto run = std::partition_point(ghosts.runs.begin(), ghosts.runs.end(),
                                        [&](const GhostRun& each) { return each.end <= at; });
  const int line = axis - rows_;
  const Index count = line < 0 ? 1 : patch.lines[line].before(position + run->end - at);
  const Patch covered = line < 0 ? patch : part(patch, line, 0, count);
  at -= run == ghosts.runs.begin() ? 0 : run[-1].end;
  for (const GhostRun::Term& term : run->terms) {
    add_source(term.source + at * term.step, term.step, covered, weight * term.weight, adds);
    adds = true;
  }
  if (ghosts.buffer >= 0 || !adds) {
    move(&fills_[(2 * axis + is_after) * cell_], 0, 0, covered, weight * run->share, adds);
  }
  return count;
}

void Extension::copy_slab(int axis, bool is_after, const Index* positions,
                          const Patch& patch) const {
  const Ghosts& slab = axes_[axis].sides[is_after];
  Index offset = 0;
  for (int a = 0; a < rows_ + 2; ++a) {
    const Index position = a < rows_ ? positions[a] : patch.lines[a - rows_].first;
    offset += (position - slab.box[a].begin) * slab.strides[a];
  }
  const Index row = slab.strides[rows_] * patch.lines[0].step;
  move(buffers_[slab.buffer] + offset, row, slab.strides[rows_ + 1], patch, 1, false);
}

void Extension::move(const char* from, Index row, Index cell, const Patch& patch, double weight,
                     bool adds) const {
  const Index rows = patch.lines[0].count, cells = patch.lines[1].count;
  kernels_.move[adds]({from, row, cell, patch.to, patch.pitch, cell_, rows, cells, packet_},
                      weight);
}

Patch Extension::part(const Patch& patch, int line, Index begin, Index end) const {
  Patch found = patch;
  Line& cells = found.lines[line];
  found.to += begin * (line == 0 ? patch.pitch : cell_);
  cells = {cells.first + begin * cells.step, cells.step, end - begin};
  return found;
}

}  // namespace anypad
