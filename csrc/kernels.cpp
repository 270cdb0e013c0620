#include "kernels.h"

#include <type_traits>

#include "computed.h"
#include "filter_loops.h"
#include "vector.h"

#ifndef ANYPAD_ISA
#define ANYPAD_ISA baseline
#endif
#define ANYPAD_QUOTE(name) #name
#define ANYPAD_NAME(name) ANYPAD_QUOTE(name)

namespace anypad {
namespace {

using Bits = std::uint32_t;
float as_float(Bits bits) { return load<float>(&bits); }
Bits as_bits(float value) { return load<Bits>(&value); }

// Each format says how its items widen into sums and round back, to the nearest even.
template <class T>
struct Exact {
  using Item = T;
  using Sum = T;
  static Sum widen(Item item) { return item; }
  static Item round(Sum sum) { return sum; }
#ifdef ANYPAD_VECTORS
  static Vector window(const char* from) { return load<Vector>(from); }
#endif
};

struct Bfloat16 {
  using Item = std::uint16_t;
  using Sum = float;
  static Sum widen(Item item) { return as_float(Bits{item} << 16); }
  static Item round(Sum sum) {
    const Bits bits = as_bits(sum);
    return Item(sum != sum ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  }
#ifdef ANYPAD_VECTORS
  static Vector window(const char* from) { return widen_bfloat16(from); }
#endif
};

struct Float16 {
  using Item = std::uint16_t;
  using Sum = float;
  static constexpr Bits kRebias = (127 - 15) << 23;
  static Sum widen(Item item) {
    const Bits size = item & 0x7fff;
    const Bits normal = (size << 13) + (size >= 0x7c00 ? 2 * kRebias : kRebias);
    const Bits subnormal = as_bits(float(int(size)) * 0x1p-24f);
    return as_float((size < 0x400 ? subnormal : normal) | Bits(item & 0x8000) << 16);
  }
  static Item round(Sum sum) {
    const Bits size = as_bits(sum) & 0x7fffffff;
    const Bits normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
    // Adding 0.5 rounds to a subnormal float16: at 0.5, a float32's last bit has the same value as
    // a subnormal float16's.
    const Bits subnormal = as_bits(as_float(size) + 0.5f) - as_bits(0.5f);
    const Bits finite = size < as_bits(0x1p-14f) ? subnormal : normal;
    const Bits beyond = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    return Item((size < as_bits(0x1p16f) ? finite : beyond) | (as_bits(sum) >> 16 & 0x8000));
  }
#ifdef ANYPAD_VECTORS
  static Vector window(const char* from) { return widen_float16(from); }
#endif
};

// A format that sums in float64, for long sums whose float32 total would lose the low bits of each
// addend. It has no recipes.
template <class Format>
struct InDouble {
  using Item = typename Format::Item;
  using Sum = double;
  static Sum widen(Item item) { return Format::widen(item); }
  static Item round(Sum sum) { return Format::round(float(sum)); }
};

// The general sum, for any strides and any packet. It is fastest on long rows, where it is one
// vector loop.
template <class Format>
void add(const Stream& stream, Index floats) {
  Stream packets = stream;
  using Item = typename Format::Item;
  using Sum = typename Format::Sum;
  if (packets.from_stride == floats * Index{sizeof(Item)} &&
      packets.to_stride == floats * Index{sizeof(Sum)}) {
    floats *= packets.count;
    packets.count = 1;
  }
  for (Index packet = 0; packet < packets.count; ++packet) {
    const char* from = packets.from + packet * packets.from_stride;
    char* to = packets.to + packet * packets.to_stride;
    for (Index i = 0; i < floats; ++i, from += sizeof(Item), to += sizeof(Sum)) {
      store(to, load<Sum>(to) + Format::widen(load<Item>(from)));
    }
  }
}

template <class Format>
void round(const char* sums, char* to, Index count) {
  using Sum = typename Format::Sum;
#ifdef ANYPAD_AVX2
  for (; std::is_same_v<Format, Float16> && count >= 8; count -= 8, sums += 32, to += 16) {
    store(to, _mm256_cvtps_ph(load<__m256>(sums), _MM_FROUND_TO_NEAREST_INT));
  }
#endif
  for (Index i = 0; i < count; ++i, sums += sizeof(Sum), to += sizeof(typename Format::Item)) {
    store(to, Format::round(load<Sum>(sums)));
  }
}

#ifdef ANYPAD_VECTORS
constexpr int kVectorBytes = sizeof(Vector);

// Runs a recipe for a row. It keeps the picks of the two ends in registers, and writes strictly in
// order. It suits thin borders around rows of a few vectors or more, where it is as fast as a copy.
template <class Format, int kWindows, class Combine>
void follow_row(const Recipe& recipe, const Stream& rows, const Vector start, Combine combine) {
  constexpr int kWidening = sizeof(typename Format::Sum) / sizeof(typename Format::Item);
  const Index tail = recipe.row.tail, last = recipe.row.last, shift = recipe.row.shift;
  const auto end_vector = [&](const std::int32_t* operands) {
    const Vector first = load<Vector>(recipe.picks + operands[2]);
    const Vector second = load<Vector>(recipe.picks + operands[4]);
    return [=, here = Index{operands[1]}, there = Index{operands[3]}](const char* from) {
      const Vector one = combine(start, Format::window(from + here), first);
      return kWindows == 1 ? one : combine(one, Format::window(from + there), second);
    };
  };
  const auto head_of = end_vector(recipe.operands), tail_of = end_vector(recipe.operands + 5);
  const auto [first_from, from_stride, first_to, to_stride, count] = rows;
  for (Index row = 0; row < count; ++row) {
    const char* from = first_from + row * from_stride;
    char* to = first_to + row * to_stride;
    store(to, head_of(from));
    for (Index at = kVectorBytes; at < last; at += kVectorBytes) {
      store(to + at, Format::window(from + (shift + at / kWidening)));
    }
    store(to + last, Format::window(from + (shift + last / kWidening)));
    store(to + tail, tail_of(from));
  }
}

// Runs a recipe on each block. It suits short rows and small planes, where a loop over runs spends
// its time on bookkeeping: here a border of any mode adds one or two shuffles per row.
template <class Format, class Combine>
void follow(const Recipe& recipe, const Stream& blocks, const Vector start, Combine combine) {
  if (recipe.row.windows == 1) return follow_row<Format, 1>(recipe, blocks, start, combine);
  if (recipe.row.windows == 2) return follow_row<Format, 2>(recipe, blocks, start, combine);
  const std::uint8_t* const all_picks = recipe.picks;
  for (Index block = 0; block < blocks.count; ++block) {
    const char* from = blocks.from + block * blocks.from_stride;
    char* to = blocks.to + block * blocks.to_stride;
    const std::int32_t* next = recipe.operands;
    const auto write = [&](const int windows, int count) __attribute__((always_inline)) {
      for (; count > 0; --count, next += 1 + 2 * windows) {
        Vector result = start;
        for (int i = 0; i < windows; ++i) {
          const Vector picks = load<Vector>(all_picks + next[2 + 2 * i]);
          result = combine(result, Format::window(from + next[1 + 2 * i]), picks);
        }
        store(to + next[0], result);
      }
    };
    for (const VectorGroup* group = recipe.groups; group != recipe.end; ++group) {
      // The usual numbers of windows are spelled out, so that their loops have no branches.
      const int count = group->count;
      switch (group->windows) {
        case kStraight:
          for (int i = 0; i < count; ++i, next += 2) {
            store(to + next[0], Format::window(from + next[1]));
          }
          break;
        case 1:
          write(1, count);
          break;
        case 2:
          write(2, count);
          break;
        case 3:
          write(3, count);
          break;
        case 4:
          write(4, count);
          break;
        default:
          write(group->windows, count);
      }
    }
  }
}

template <bool kWords>
void shuffle(const Recipe& recipe, const Stream& blocks, const char* fill) {
  follow<Exact<char>>(
      recipe, blocks, load<Vector>(fill), [](Vector kept, Vector window, Vector picks) {
        return kWords ? merge_words(kept, window, picks) : merge(kept, window, picks);
      });
}

void prefetch([[maybe_unused]] const char* address) {
#ifdef __GNUC__
  __builtin_prefetch(address);
#endif
}

// Writes each row run by run. It needs no recipe, so it suits a copy that runs only once.
void write_rows(const RowRun* first, const RowRun* end, const Stream& rows, const char* pattern) {
  constexpr Index kLongRun = 4096, kTileBytes = 8192;
  const Vector fill = load<Vector>(pattern);
  const Index from_stride = rows.from_stride, to_stride = rows.to_stride;
  // Rows go in tiles that stay in cache, so that each run has a tight loop of its own.
  const Index tile = kTileBytes / (end[-1].to + end[-1].bytes) + 1;
  // Rows far apart, as in a window, defeat the hardware prefetcher.
  const bool are_apart = from_stride > 2 * to_stride;
  for (Index done = 0; done < rows.count; done += tile) {
    const Index count = rows.count - done < tile ? rows.count - done : tile;
    for (const RowRun* run = first; run != end && are_apart; ++run) {
      for (Index row = done; row < done + count && run->step == 1; ++row) {
        const char* from = rows.from + row * from_stride + run->from;
        for (Index at = 0; at < run->bytes && at < kLongRun; at += 64) prefetch(from + at);
        prefetch(from + run->bytes - 1);
      }
    }
    for (const RowRun* run = first; run != end; ++run) {
      const Index bytes = run->bytes, step = run->step, chunk = run->chunk;
      const auto write = [&](const Index size, auto write_chunk) __attribute__((always_inline)) {
        const char* from = rows.from + done * from_stride + run->from;
        char* to = rows.to + done * to_stride + run->to;
        for (Index row = 0; row < count; ++row, from += from_stride, to += to_stride) {
          for (Index at = 0; at < bytes - size; at += size) write_chunk(to, from, at);
          write_chunk(to, from, bytes - size);  // It overlaps the one before it.
        }
      };
      if (step == 1 && bytes >= kLongRun) {
        write(bytes, [=](char* to, const char* from, Index) { std::memmove(to, from, bytes); });
      } else if (step == 1 && bytes >= kVectorBytes) {
        write(kVectorBytes, [](char* to, const char* from, Index at) {
          store(to + at, load<Vector>(from + at));
        });
      } else if (run->read == 0) {
        write(chunk, [=](char* to, const char*, Index at) { store_first(to + at, fill, chunk); });
      } else {
        const Vector picks = load<Vector>(run->picks);
        // Without masked loads a short read is slow. So load a whole vector whenever it ends before
        // the last row, since it then lies within the array.
        const char* const last = rows.from + (rows.count - 1) * from_stride + run->from;
        write(chunk, [=, read = run->read](char* to, const char* from, Index at) {
          from += step * at;
          const bool is_whole = kVectorBytes < 64 && last - from >= kVectorBytes;
          const Vector window = is_whole ? load<Vector>(from) : load_first(from, read);
          store_first(to + at, merge(fill, window, picks), chunk);
        });
      }
    }
  }
}

template <class Format>
void gather(const Recipe& recipe, const Stream& blocks) {
  typedef typename Format::Sum Sums __attribute__((vector_size(kVectorBytes)));
  follow<Format>(recipe, blocks, Vector{}, [](Vector sums, Vector window, Vector picks) {
    return Vector(Sums(sums) + Sums(merge_words(Vector{}, window, picks)));
  });
}
#else
constexpr int kVectorBytes = 0;
constexpr auto write_rows = nullptr;
template <bool kWords>
constexpr auto shuffle = nullptr;
template <class Format>
constexpr auto gather = nullptr;
#endif

template <class Format>
constexpr SumKernels kSums = {gather<Format>, add<Format>, round<Format>,
                              sizeof(typename Format::Item), sizeof(typename Format::Sum)};
template <class Format>
constexpr SumKernels kLongSums = {nullptr, add<InDouble<Format>>, round<InDouble<Format>>,
                                  sizeof(typename Format::Item), sizeof(double)};

}  // namespace

const Kernels ANYPAD_ISA = {
    ANYPAD_NAME(ANYPAD_ISA),
    kVectorBytes,
    {shuffle<false>, shuffle<true>},
    write_rows,
    {kSums<Float16>, kSums<Bfloat16>, kSums<Exact<float>>, kSums<Exact<double>>},
    {kLongSums<Float16>, kLongSums<Bfloat16>, kLongSums<Exact<float>>, kSums<Exact<double>>},
    {border_kernels<float>, border_kernels<double>},
    {filter_kernels<float>, filter_kernels<double>}};

}  // namespace anypad
