// The leaf loops, as plain data and function pointers. kernels.cpp is compiled once per
// instruction set, so nothing here may be inline code: the linker could keep the widest copy.
#pragma once

#include <cstdint>

namespace anypad {

using Index = std::int64_t;

constexpr int kWidestVector = 64;
constexpr std::uint8_t kKeep = 0x80;  // A pick that takes nothing from its window.

// One vector of a block's output, gathered from `windows` loads, or else a `straight` copy.
struct Step {
  std::int32_t to, from, straight, windows;
};

// A recipe that writes one block. Each window has an offset and a vector of byte picks.
struct Recipe {
  const Step *steps, *end;
  const std::int32_t* offsets;
  const std::uint8_t* picks;
};

// `count` blocks or cells, and the bytes between them on each side.
struct Stream {
  const char* from;
  Index from_stride;
  char* to;
  Index to_stride, count;
};

enum class Float { kFloat16, kBfloat16, kFloat32, kFloat64 };

// Sums are kept in float32, or in float64 for float64.
struct SumKernels {
  void (*gather)(const Recipe&, Stream);
  void (*add)(Stream, Index floats_per_cell);
  void (*round)(const char* sums, char* to, Index count);
  int item_bytes, sum_bytes;
};

struct Kernels {
  const char* name;
  int vector_bytes;  // Zero where there is no byte shuffle, and so no recipe.
  void (*shuffle)(const Recipe&, Stream, const char* fill);
  SumKernels sums[4];  // Indexed by Float.
};

extern const Kernels baseline, avx2, avx512;

}  // namespace anypad
