// The leaf loops, as plain data and function pointers. kernels.cpp is compiled once per instruction
// set, so nothing here may be inline code: the linker could keep a copy that uses instructions
// which the CPU lacks.
#pragma once

#include <cstdint>

namespace anypad {

using Index = std::int64_t;

constexpr int kWidestVector = 64;

// A window is one vector load from the source, and a pick is one byte of a shuffle mask. A pick is
// kKeep plus its own index in the vector, or kTake plus an index into the window.
constexpr std::uint8_t kKeep = 0x80, kTake = 0x40;

// `count` vectors of a block that are each gathered from `windows` loads, or copied straight.
constexpr int kStraight = -1;
struct VectorGroup {
  std::int32_t windows, count;
};

// A row that is a straight copy but for its first and last vector, each of one or two windows.
// Its middle vectors start no later than `last`, and read `shift` bytes on from their place.
struct Row {
  std::int32_t tail, last, shift, windows;
};

// A recipe that writes one block. For each vector, the operands hold where it goes, then for each
// window where it is read and where its byte picks are. A straight vector has no picks.
// A recipe for a row has no groups, and only the operands of its two ends.
struct Recipe {
  const VectorGroup *groups, *end;
  const std::int32_t* operands;
  const std::uint8_t* picks;
  Row row;
};

// `count` blocks or packets, with their strides in bytes on each side. Pass it by reference. A copy
// would reload recent stores with wider loads, which defeats store forwarding and stalls until the
// last block has reached the cache.
struct Stream {
  const char* from;
  Index from_stride;
  char* to;
  Index to_stride, count;
};

// One run of a row, in bytes. It is written in chunks of whole packets, each a shuffle of `read`
// source bytes. The source advances `step` times as far as the target does.
struct RowRun {
  Index to, from, bytes, step, chunk, read;
  std::uint8_t picks[kWidestVector];
};

constexpr int kMaxTerms = 8, kMaxViews = 1 + 2 * kMaxTerms;

struct Loop {
  Index count, strides[kMaxViews];
};

// The two innermost loops of a step, and where each of its views starts. step.h lists the views.
struct Plane {
  char* at[kMaxViews];
  const Loop *lines, *cells;
  int views;
};

struct BorderKernels {
  void (*weighted_sum)(const Plane&);
  void (*ramp)(const Plane&, double width);
  // For each line of the stream, the mean of `depth` items that lie `stride` apart.
  void (*mean)(const Stream&, Index stride, Index depth);
  void (*affine[2])(const Plane&, bool conjugates);  // For real items, then complex ones.
};

enum class Float { kFloat16, kBfloat16, kFloat32, kFloat64 };

struct SumKernels {
  void (*gather)(const Recipe&, const Stream&);  // Null if there are no recipes.
  void (*add)(const Stream&, Index floats_per_packet);
  void (*round)(const char* sums, char* to, Index count);
  int item_bytes, sum_bytes;
};

// A box of cells, each a `packet` of floats, with the bytes between its rows and between its cells.
struct Move {
  const char* from;
  Index from_row, from_cell;
  char* to;
  Index to_row, to_cell, rows, cells, packet;
};

constexpr int kLongestColumn = 4, kBlockRows = 4, kTotalsPerTap = 8;

// Taps that lie on consecutive rows of one plane, from `offset` bytes past the window's corner.
struct Column {
  Index plane, offset, length;
  char weights[kLongestColumn * sizeof(double)];  // In the precision of the cells.
};

// The windows of some rows of a result, each `bytes` long. A plane may be read a vector too far.
struct Windows {
  const Column *columns, *end;
  const char* const* planes;
  Index pitch;
  char* result;
  Index result_pitch, rows, bytes;
  bool streams = false;  // True to write past the caches.
  // Rows to fetch into the cache meanwhile, or 0. They are never read, and may lie anywhere.
  Index ahead = 0, ahead_pitch = 0;
};

struct FilterKernels {
  void (*move[2])(const Move&, double weight);  // It sets the target, or adds to it.
  void (*sum)(const Windows&);
  // Adds each tap's cells, times those of the result, to that tap's totals.
  void (*multiply)(const Windows&, double* totals);
  void (*finish_streams)();  // It waits for their stores. Null if it cannot stream.
};

struct Kernels {
  const char* name;
  int vector_bytes;  // Zero where there is no byte shuffle, and so no recipe.
  // For items of any size, then for multiples of four bytes.
  void (*shuffle[2])(const Recipe&, const Stream&, const char* fill);
  void (*write_rows)(const RowRun* first, const RowRun* end, const Stream& rows, const char* fill);
  // Indexed by Float. Sums are kept in float32, but long ones and float64's in float64.
  SumKernels sums[4], long_sums[4];
  // For float32 and float64.
  BorderKernels borders[2];
  FilterKernels filters[2];
};

extern const Kernels baseline, avx2, avx512;

}  // namespace anypad
