#include "recipe.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <string>
#include <utility>

namespace anypad {
namespace {

constexpr Index kMaxReach = 1 << 30;  // Recipes hold 32-bit offsets.

using Operands = std::vector<std::int32_t>;

constexpr auto by_from = [](Link a, Link b) { return a.from < b.from; };
constexpr auto by_to = [](Link a, Link b) { return a.to < b.to; };

}  // namespace

// Finds the operands of single vectors, and keeps one copy of each vector of picks.
class Table::Assembler {
 public:
  Assembler(std::vector<Link> links, Index written, Units units)
      : lanes(units.vector_bytes / units.held), links_(std::move(links)), units_(units) {
    if (links_.empty() || written < lanes) return;
    if (!std::is_sorted(links_.begin(), links_.end(), by_to)) {
      std::stable_sort(links_.begin(), links_.end(), by_to);
    }
    // Windows stay between the first and the last unit read, and so inside the array.
    const auto [first, last] = std::minmax_element(links_.begin(), links_.end(), by_from);
    last_window_ = last->from + 1 - lanes;
    is_possible =
        last_window_ >= first->from && std::max(-first->from, last->from) * units.read <= kMaxReach;
  }

  // If the units [to, to + count) are a contiguous copy, the byte offset of their source.
  std::optional<std::int32_t> straight(Index to, Index count) const {
    const std::vector<Link> found = wanted(to, count);
    if (Index(found.size()) != count) return {};
    for (Index i = 0; i < count; ++i) {
      if (found[i].to != to + i || found[i].from != found[0].from + i) return {};
    }
    return std::int32_t(found[0].from * units_.read);
  }

  // The operands that gather the vector at `to`. Each window starts at the lowest unit still
  // wanted, and gives each lane at most one unit.
  Operands gathered(Index to, size_t min_windows = 0) {
    Operands operands{std::int32_t(to * units_.held)};
    for (auto left = wanted(to, lanes); !left.empty() || operands.size() / 2 < min_windows;) {
      Index from = last_window_;
      for (const Link link : left) from = std::min(from, link.from);
      std::string picks(units_.vector_bytes, 0);
      std::iota(picks.begin(), picks.end(), kKeep);
      const auto take = [&](Link link) {
        char* lane = &picks[(link.to - to) * units_.held];
        if (link.from >= from + lanes || (*lane & kTake)) return false;
        std::iota(lane, lane + units_.held, kTake + (link.from - from) * units_.held);
        return true;
      };
      left.erase(std::remove_if(left.begin(), left.end(), take), left.end());
      const auto entry = picks_.emplace(picks, std::int32_t(pick_bytes())).first;
      operands.insert(operands.end(), {std::int32_t(from * units_.read), entry->second});
    }
    return operands;
  }

  Index pick_bytes() const { return Index(picks_.size()) * units_.vector_bytes; }

  Table finish(Table table) const {
    table.picks_.resize(pick_bytes() / sizeof(Line) + 1);
    for (const auto& [picks, offset] : picks_) {
      picks.copy(reinterpret_cast<char*>(table.picks_.data()) + offset, picks.size());
    }
    return table;
  }

  const Index lanes;
  bool is_possible = false;

 private:
  std::vector<Link> wanted(Index to, Index count) const {
    return {std::lower_bound(links_.begin(), links_.end(), Link{to, 0}, by_to),
            std::lower_bound(links_.begin(), links_.end(), Link{to + count, 0}, by_to)};
  }

  std::vector<Link> links_;
  const Units units_;
  Index last_window_ = 0;
  std::map<std::string, std::int32_t> picks_;
};

std::optional<Table> Table::for_row(std::vector<Link> links, Index written, Units units) {
  Assembler assembler(std::move(links), written, units);
  const Index lanes = assembler.lanes, tail = written - lanes;
  if (!assembler.is_possible || tail <= lanes) return {};
  // The straight middle must cover the gap between the two end vectors, and may overlap either.
  for (Index last = tail - lanes; last < tail; ++last) {
    const Index first = std::min(lanes, last);
    const auto from = assembler.straight(first, last + lanes - first);
    if (!from && last >= lanes) break;
    if (!from) continue;
    Table table;
    table.row_ = {std::int32_t(tail * units.held), std::int32_t(last * units.held),
                  std::int32_t(*from - first * units.read), 1};
    for (const Index to : {Index{0}, tail}) {
      const size_t windows = assembler.gathered(to).size() / 2;
      if (windows > 2) return {};
      if (windows == 2) table.row_.windows = 2;
      const Operands operands = assembler.gathered(to, 2);
      table.operands_.insert(table.operands_.end(), operands.begin(), operands.end());
    }
    return assembler.finish(std::move(table));
  }
  return {};
}

std::optional<Table> Table::for_block(std::vector<Link> links, Index written, Units units) {
  Assembler assembler(std::move(links), written, units);
  if (!assembler.is_possible) return {};
  const Index lanes = assembler.lanes;
  Table table;
  std::map<int, std::vector<Operands>> by_windows;  // Vectors not yet put in a group.
  for (Index next = 0; next < written; next += lanes) {
    const Index to = std::min(next, written - lanes);  // The last vector overlaps its neighbour.
    if (const auto from = assembler.straight(to, lanes)) {
      by_windows[kStraight].push_back({std::int32_t(to * units.held), *from});
    } else {
      Operands operands = assembler.gathered(to);
      by_windows[int(operands.size() / 2)].push_back(std::move(operands));
    }
    if (assembler.pick_bytes() > kMaxBlockBytes) return {};  // The reads are too scattered.

    // Group vectors by their number of windows, but only within kGroupBytes, since memory is
    // fastest when written in order.
    if ((next + lanes) * units.held % kGroupBytes != 0 && next + lanes < written) continue;
    for (const auto& [windows, vectors] : std::exchange(by_windows, {})) {
      table.groups_.push_back({windows, std::int32_t(vectors.size())});
      for (const Operands& operands : vectors) {
        table.operands_.insert(table.operands_.end(), operands.begin(), operands.end());
      }
    }
  }
  return assembler.finish(std::move(table));
}

}  // namespace anypad
