#include "stack.h"

#include <cstring>

#include "copy.h"

namespace anypad {

void stack(const std::vector<Item>& items, char* batch, Index slot, std::string_view fill,
           Team team) {
  const Index item_bytes = Index(fill.size());
  const auto fill_bytes = [&](char* to, Index total) {
    if (total <= 0) return;
    if (fill.find_first_not_of(fill[0]) == fill.npos) return void(std::memset(to, fill[0], total));
    std::memcpy(to, fill.data(), std::min(item_bytes, total));
    repeat(to, item_bytes, total);
  };
  const Index piece = (kTaskBytes / item_bytes + 1) * item_bytes,
              pieces = (slot + piece - 1) / piece;
  const auto run_task = [&](Index task) {
    const Item& item = items[task / pieces];
    char* to = batch + task / pieces * slot;
    const Index begin = task % pieces * piece, end = std::min(begin + piece, slot);
    const Index first = std::clamp(item.start, begin, end);
    const Index last = std::clamp(item.start + item.bytes, begin, end);
    fill_bytes(to + begin, first - begin);
    if (first < last) std::memmove(to + first, item.data + (first - item.start), last - first);
    fill_bytes(to + last, end - last);
  };
  const Index count = Index(items.size());
  parallel_for(count * pieces, count * slot, team, std::cref(run_task));
}

}  // namespace anypad
