#include "stack.h"

#include <cstring>

#include "copy.h"

namespace anypad {

void stack(const std::vector<Item>& items, char* batch, Index slot, std::string_view fill,
           Team team) {
  const Index item_bytes = Index(fill.size());
  const auto fill_bytes = [&](char* to, Index total) {
    if (total <= 0) return;
    if (fill.find_first_not_of(fill[0]) == fill.npos) {
      std::memset(to, fill[0], total);
      return;
    }
    std::memcpy(to, fill.data(), std::min(item_bytes, total));
    repeat(to, item_bytes, total);
  };
  const Index part = (kTaskBytes / item_bytes + 1) * item_bytes;
  const Index parts = (slot + part - 1) / part;
  const auto run_task = [&](Index task) {
    const Item& item = items[task / parts];
    char* to = batch + task / parts * slot;
    const Index begin = task % parts * part, end = std::min(begin + part, slot);
    const Index first = std::clamp(item.start, begin, end);
    const Index last = std::clamp(item.start + item.bytes, begin, end);
    fill_bytes(to + begin, first - begin);
    if (first < last) std::memmove(to + first, item.data + (first - item.start), last - first);
    fill_bytes(to + last, end - last);
  };
  const Index count = Index(items.size());
  parallel_for(count * parts, count * slot, team, std::cref(run_task));
}

}  // namespace anypad
