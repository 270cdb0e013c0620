#include "table.h"

#include <cstdlib>
#include <cstring>

namespace anypad {
namespace {

constexpr Index kMinRepeats = 8;        // Fewer uses do not repay the compiling.
constexpr Index kPlaneBytes = 8 << 10;  // Past this, a recipe per row is as fast and far smaller.
constexpr Index kGroupVectors = 4;      // Smaller blocks are grouped, to fill their vectors.
constexpr Index kMaxReach = 1 << 30;    // Recipes hold 32-bit offsets.

// Calls visit(source offset, padded offset) for each cell that is a copy of the source.
template <class Visit>
void for_each_cell(const Geometry& geometry, int level, Index source, Index padded, Visit& visit) {
  if (level == geometry.rank()) return visit(source, padded);
  const Axis& axis = geometry.axes[level];
  for (const Segment& segment : axis.segments) {
    segment.for_each_run(segment.clip({0, axis.padded_size}), [&](Index at, Run run) {
      for (Index i = 0; i < run.length && run.source != kFill; ++i) {
        for_each_cell(geometry, level + 1, source + (run.source + i * run.step) * axis.stride,
                      padded + (at + i) * axis.padded_stride, visit);
      }
    });
  }
}

}  // namespace

std::optional<Table> Table::compile(const Geometry& geometry, int outermost, Units units,
                                    int vector_bytes) {
  if (vector_bytes == 0) return {};
  Index repeats = 1;
  for (const Axis& axis : geometry.axes) repeats *= axis.padded_size;

  // Take in axes from the inside, while the block stays small and is used often.
  Table table;
  table.level = geometry.rank() - 1;
  Index bytes = geometry.cell, padded_bytes = geometry.cell;
  for (; table.level > outermost; --table.level) {
    const Axis& axis = geometry.axes[table.level];
    const bool is_row = table.level == geometry.rank() - 1;
    const Index held = std::max(bytes * axis.size, padded_bytes * axis.padded_size);
    if (held > (is_row ? kMaxBlockBytes * units.read / units.held : kPlaneBytes)) break;
    if (repeats / axis.padded_size < kMinRepeats) break;
    bytes *= axis.size;
    padded_bytes *= axis.padded_size;
    repeats /= axis.padded_size;
  }
  if (table.level == geometry.rank() - 1) return {};
  for (int level = table.level; level < geometry.rank(); ++level) {
    const Axis& axis = geometry.axes[level];
    const Index stride = units.backward ? axis.padded_stride : axis.stride;
    if (stride % units.read != 0) return {};
  }

  const Axis& outer = geometry.axes[table.level];
  const Index written = units.backward ? bytes : padded_bytes;
  if (std::min(bytes, padded_bytes) < 2 * vector_bytes &&
      (units.backward || outer.padded_stride == written)) {
    const Index wanted = (kGroupVectors * vector_bytes - 1) / std::min(bytes, padded_bytes) + 1;
    const Index room = kPlaneBytes / std::max(bytes, padded_bytes);
    table.group = std::max<Index>(1, std::min({wanted, room, outer.size, outer.padded_size}));
  }

  std::vector<Link> links;
  auto link = [&](Index source, Index padded) {
    const Index to = (units.backward ? source : padded) / units.read;
    const Index from = (units.backward ? padded : source) / units.read;
    for (Index i = 0; i < geometry.cell / units.read; ++i) links.push_back({to + i, from + i});
  };
  for (Index i = 0; i < table.group; ++i) {
    for_each_cell(geometry, table.level + 1, i * outer.stride, i * outer.padded_stride, link);
  }
  if (!table.assemble(std::move(links), table.group * written / units.read, units, vector_bytes)) {
    return {};
  }
  return table;
}

bool Table::assemble(std::vector<Link> links, Index written, Units units, int vector_bytes) {
  const Index lanes = vector_bytes / units.held;
  if (links.empty() || written < lanes) return false;
  const auto by_from = [](Link a, Link b) { return a.from < b.from; };
  const auto by_to = [](Link a, Link b) { return a.to < b.to; };
  // Windows stay between the first and the last unit read, and so inside the array.
  const Index first = std::min_element(links.begin(), links.end(), by_from)->from;
  const Index last = std::max_element(links.begin(), links.end(), by_from)->from + 1 - lanes;
  if (last < first || std::max(-first, last) * units.read > kMaxReach) return false;
  if (units.backward) std::stable_sort(links.begin(), links.end(), by_to);

  std::vector<std::uint8_t> picks;
  std::vector<Link> wanted;
  for (Index next = 0; next < written; next += lanes) {
    const Index to = std::min(next, written - lanes);  // The last vector overlaps its neighbour.
    wanted.assign(std::lower_bound(links.begin(), links.end(), Link{to, 0}, by_to),
                  std::lower_bound(links.begin(), links.end(), Link{to + lanes, 0}, by_to));
    Step step{std::int32_t(to * units.held), 0, 0, 0};

    const auto in_line = [&](Link link) { return link.from - link.to == wanted[0].from - to; };
    if (Index(wanted.size()) == lanes && std::all_of(wanted.begin(), wanted.end(), in_line)) {
      step.from = std::int32_t(wanted[0].from * units.read);
      Step* before = steps_.empty() ? nullptr : &steps_.back();
      if (before && before->straight && step.to == before->to + before->straight * vector_bytes &&
          step.from == before->from + before->straight * lanes * units.read) {
        ++before->straight;
        continue;
      }
      step.straight = 1;
      wanted.clear();
    }

    // Each window starts at the lowest unit still wanted, and gives a lane at most one unit.
    for (; !wanted.empty(); ++step.windows) {
      const Index from =
          std::min(last, std::min_element(wanted.begin(), wanted.end(), by_from)->from);
      offsets_.push_back(std::int32_t(from * units.read));
      const auto window = picks.insert(picks.end(), vector_bytes, kKeep);
      const auto take = [&](Link link) {
        const auto lane = window + (link.to - to) * units.held;
        if (link.from >= from + lanes || *lane != kKeep) return false;
        for (Index i = 0; i < units.held; ++i) {
          lane[i] = std::uint8_t((link.from - from) * units.held + i);
        }
        return true;
      };
      wanted.erase(std::remove_if(wanted.begin(), wanted.end(), take), wanted.end());
    }
    steps_.push_back(step);
    if (Index(picks.size()) > 2 * kMaxBlockBytes) return false;  // The reads are too scattered.
  }
  picks_.resize(picks.size() / sizeof(Line) + 1);
  std::copy(picks.begin(), picks.end(), reinterpret_cast<std::uint8_t*>(picks_.data()));
  return true;
}

}  // namespace anypad
