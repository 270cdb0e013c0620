// Compiles the innermost axes of a geometry into a recipe of vector shuffles.
#pragma once

#include <optional>

#include "geometry.h"

namespace anypad {

constexpr Index kMaxBlockBytes = 32 << 10;  // So that a recipe and its block stay in cache.

// What a recipe moves: units that are `read` bytes in memory and `held` bytes in a vector.
struct Units {
  Index read, held;
  bool backward;  // From the padded array to the source.
};

// A recipe for `group` consecutive positions of the axis at `level`, with all axes inside it.
// The array that it writes must be dense below `level`.
class Table {
 public:
  // Empty where no recipe would repay its making. Levels before `outermost` are not tried.
  static std::optional<Table> compile(const Geometry&, int outermost, Units, int vector_bytes);

  Recipe recipe() const {
    return {steps_.data(), steps_.data() + steps_.size(), offsets_.data(), picks_[0].bytes};
  }

  int level = 0;
  Index group = 1;

 private:
  struct Link {
    Index to, from;  // In units.
  };
  struct alignas(kWidestVector) Line {
    std::uint8_t bytes[kWidestVector];
  };

  bool assemble(std::vector<Link> links, Index written, Units, int vector_bytes);

  std::vector<Step> steps_;
  std::vector<std::int32_t> offsets_;
  std::vector<Line> picks_;
};

}  // namespace anypad
