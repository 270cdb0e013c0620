// Copies items of different lengths into the equal slots of a batch, and fills what is left.
#pragma once

#include <string_view>
#include <vector>

#include "threads.h"

namespace anypad {

struct Item {
  const char* data;
  Index bytes;
  Index start;  // Within its slot, in bytes.
};

// Writes the whole batch in one pass. It suits items so small that a job for each would cost more
// than the copying.
void stack(const std::vector<Item>& items, char* batch, Index slot, std::string_view fill,
           Team team);

}  // namespace anypad
