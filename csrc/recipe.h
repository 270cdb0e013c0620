// Compiles the links between two blocks of memory into a recipe of vector shuffles.
#pragma once

#include <optional>
#include <vector>

#include "kernels.h"

namespace anypad {

constexpr Index kMaxBlockBytes = 32 << 10;  // So that a recipe and its block stay in cache.
constexpr Index kGroupBytes = 2 << 10;      // Enough vectors to make a loop over them long.

// What a recipe moves: units that are `read` bytes in memory and `held` bytes in a vector.
struct Units {
  Index read, held;
  int vector_bytes;
};

// Says that the unit `to` of the written block is made from the source unit `from`.
struct Link {
  Index to, from;
};

// Compiles a recipe, and owns its data.
class Table {
 public:
  // Each returns nothing if no such recipe can write the `written` units of the block.
  static std::optional<Table> for_row(std::vector<Link>, Index written, Units);
  static std::optional<Table> for_block(std::vector<Link>, Index written, Units);

  Recipe recipe() const {
    return {groups_.data(), groups_.data() + groups_.size(), operands_.data(), picks_[0].bytes,
            row_};
  }

  Index group = 1;  // How many blocks the recipe writes at once.

 private:
  class Assembler;
  struct alignas(kWidestVector) Line {
    std::uint8_t bytes[kWidestVector];
  };

  std::vector<VectorGroup> groups_;
  std::vector<std::int32_t> operands_;
  std::vector<Line> picks_;
  Row row_{};
};

}  // namespace anypad
