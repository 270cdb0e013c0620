// The leaf loops of a correlation, for the instruction set being compiled.
#pragma once

#include <type_traits>

#include "vector.h"

#ifdef __GNUC__
#define ANYPAD_UNROLL _Pragma("GCC unroll 16")
#define ANYPAD_UNROLL_SOME _Pragma("GCC unroll 4")
#define ANYPAD_INLINE __attribute__((always_inline))
#else
#define ANYPAD_UNROLL
#define ANYPAD_UNROLL_SOME
#define ANYPAD_INLINE
#endif

namespace anypad {
namespace {

#ifdef ANYPAD_VECTORS
constexpr int kPackBytes = sizeof(Vector);
#else
constexpr int kPackBytes = 16;
#endif

#if defined(ANYPAD_AVX2) && defined(__AVX512VBMI__)
inline void stream_vector(char* to, Vector all) {
  _mm512_stream_si512(reinterpret_cast<Vector*>(to), all);
}
#elif defined(ANYPAD_AVX2)
inline void stream_vector(char* to, Vector all) {
  _mm256_stream_si256(reinterpret_cast<Vector*>(to), all);
}
#endif
#ifdef ANYPAD_AVX2
constexpr bool kCanStream = true;
constexpr auto finish_streams = [] { _mm_sfence(); };
#else
constexpr bool kCanStream = false;
constexpr auto finish_streams = nullptr;
#endif

// A block of sums stays in registers: this many rows, of up to this many packs.
constexpr int kBlockPacks = kPackBytes == 64 ? 4 : 2;

template <class T>
struct FilterLoops {
#ifdef __GNUC__
  typedef T Pack __attribute__((vector_size(kPackBytes)));
#else
  using Pack = T;
#endif
  static constexpr Index kPack = sizeof(Pack), kItem = sizeof(T), kLanes = kPack / kItem;

  static Pack spread(T number) { return number - Pack{}; }

  // GCC would rather load the cells again in each instruction that uses them.
  static Pack load_once(const char* from) {
    Pack cells = load<Pack>(from);
#ifdef ANYPAD_AVX2
    asm("" : "+v"(cells));
#endif
    return cells;
  }

  static Pack multiply_add(Pack a, Pack b, Pack sum) {
#if defined(ANYPAD_AVX2) && defined(__AVX512VBMI__)
    if constexpr (kItem == 4) return _mm512_fmadd_ps(a, b, sum);
    if constexpr (kItem == 8) return _mm512_fmadd_pd(a, b, sum);
#elif defined(ANYPAD_AVX2) && defined(__FMA__)
    if constexpr (kItem == 4) return _mm256_fmadd_ps(a, b, sum);
    if constexpr (kItem == 8) return _mm256_fmadd_pd(a, b, sum);
#else
    return a * b + sum;
#endif
  }

  // These touch only the first `bytes` of a pack. The other lanes load as zeros.
#if defined(ANYPAD_AVX2) && defined(__AVX512VBMI__)
  static Pack load_some(const char* from, Index bytes) { return Pack(load_first(from, bytes)); }
  static void store_some(char* to, Pack pack, Index bytes) { store_first(to, Vector(pack), bytes); }
#elif defined(ANYPAD_AVX2)
  static Pack load_some(const char* from, Index bytes) {
    const Vector mask = _mm256_cmpgt_epi32(_mm256_set1_epi32(int(bytes)),
                                           _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
    return Pack(_mm256_maskload_ps(reinterpret_cast<const float*>(from), mask));
  }
  static void store_some(char* to, Pack pack, Index bytes) { store_first(to, Vector(pack), bytes); }
#else
  static Pack load_some(const char* from, Index bytes) {
    Pack pack{};
    std::memcpy(&pack, from, bytes);
    return pack;
  }
  static void store_some(char* to, Pack pack, Index bytes) { std::memcpy(to, &pack, bytes); }
#endif

  template <bool kAdds>
  static void move(const Move& given, double factor) {
    const Move m = given;  // A copy, which no store can alias.
    const T weight = T(factor);
    const Index cell = m.packet * kItem, bytes = m.cells * cell;
    const bool is_flat = m.from_cell == 0 && m.packet == 1;
    if (m.to_cell == cell && (m.from_cell == cell || is_flat) && 2 * bytes >= kPack) {
      return is_flat ? move_rows<kAdds, true>(m, weight) : move_rows<kAdds, false>(m, weight);
    }
    const auto line = [&](Index from_start, Index to_start, Index count, Index from_step,
                          Index to_step) ANYPAD_INLINE {
      for (Index part = 0; part < cell; part += kItem) {
        const char* from = m.from + from_start + part;
        char* to = m.to + to_start + part;
        ANYPAD_UNROLL_SOME
        for (Index i = 0; i < count; ++i) {
          const T term = weight * load<T>(from + i * from_step);
          store(to + i * to_step, kAdds ? load<T>(to + i * to_step) + term : term);
        }
      }
    };
    // Take the rows innermost if there are few cells, or if the rows lie closer together.
    const auto apart = [](Index a, Index b) { return (a < 0 ? -a : a) + (b < 0 ? -b : b); };
    if (m.cells < 4 ||
        (m.rows >= 4 && apart(m.from_row, m.to_row) < apart(m.from_cell, m.to_cell))) {
      for (Index i = 0; i < m.cells; ++i) {
        line(i * m.from_cell, i * m.to_cell, m.rows, m.from_row, m.to_row);
      }
    } else {
      for (Index i = 0; i < m.rows; ++i) {
        line(i * m.from_row, i * m.to_row, m.cells, m.from_cell, m.to_cell);
      }
    }
  }

  template <bool kAdds, bool kIsFlat>
  static void move_rows(const Move m, T weight) {
    const Index bytes = m.cells * m.packet * kItem, whole = bytes / kPack * kPack;
    for (Index row = 0; row < m.rows; ++row) {
      const char* from = m.from + row * m.from_row;
      char* to = m.to + row * m.to_row;
      const Pack flat = spread(load<T>(from));
      ANYPAD_UNROLL_SOME
      for (Index at = 0; at < whole; at += kPack) {
        const Pack term = weight * (kIsFlat ? flat : load<Pack>(from + at));
        store(to + at, kAdds ? load<Pack>(to + at) + term : term);
      }
      if (const Index rest = bytes - whole) {
        const Pack term = weight * (kIsFlat ? flat : load_some(from + whole, rest));
        store_some(to + whole, kAdds ? load_some(to + whole, rest) + term : term, rest);
      }
    }
  }

  // Calls `run` with a column's length as a constant.
  template <class Body>
  ANYPAD_INLINE static inline void with_length(Index length, Body&& run) {
    static_assert(kLongestColumn == 4);
    switch (length) {
      case 1:
        return run(std::integral_constant<int, 1>{});
      case 2:
        return run(std::integral_constant<int, 2>{});
      case 3:
        return run(std::integral_constant<int, 3>{});
      default:
        return run(std::integral_constant<int, 4>{});
    }
  }

  // Asks for the rows that are read next, line by line in the order in which they lie.
  struct Prefetcher {
    Prefetcher(const Windows& w, Index row)
        : bytes(w.ahead ? w.bytes : 0),
          pitch(w.ahead_pitch),
          address(w.ahead + row * pitch),
          row_end(address + bytes) {}

    template <int kLines>
    ANYPAD_INLINE inline void advance() {
#ifdef __GNUC__
      if (!bytes) return;
      ANYPAD_UNROLL
      for (int i = 0; i < kLines; ++i, address += 64)
        __builtin_prefetch(reinterpret_cast<const char*>(address));
      if (pitch != bytes && address >= row_end) {
        row_end += pitch;
        address = row_end - bytes;
      }
#endif
    }

    Index bytes, pitch, address, row_end;
  };

  // Writes past the caches. An ordinary store among these, even of one float, would halve their
  // speed.
  static void stream(char* to, Pack pack, Index bytes) {
#ifdef ANYPAD_AVX2
    if (bytes >= kPack && reinterpret_cast<std::uintptr_t>(to) % kPack == 0) {
      return stream_vector(to, Vector(pack));
    }
    int words[kPack / 4];
    store(words, pack);
    for (Index i = 0; i < kPack / 4 && 4 * i < bytes; ++i)
      _mm_stream_si32(reinterpret_cast<int*>(to) + i, words[i]);
#endif
  }

  // Writes `kRows` rows of `kPacks` packs, from byte `at` of each up to `end` at most. A load
  // across two cache lines takes as long as two multiplications, so each serves all the taps of a
  // column.
  template <int kRows, int kPacks>
  ANYPAD_INLINE static inline void sum_block(const Windows& w, Index row, Index at, Index end,
                                             Prefetcher& ahead) {
    const Index pitch = w.pitch, start = row * pitch + at;
    ahead.template advance<(kRows * kPacks * kPack + 63) / 64>();
    Pack sums[kRows][kPacks] = {};
    for (const Column* column = w.columns; column != w.end; ++column) {
      const char* from = w.planes[column->plane] + column->offset + start;
      with_length(column->length, [&](auto length) ANYPAD_INLINE {
        constexpr int kTaps = decltype(length)::value;
        Pack weights[kTaps];
        ANYPAD_UNROLL
        for (int t = 0; t < kTaps; ++t) weights[t] = spread(load<T>(column->weights + t * kItem));
        ANYPAD_UNROLL
        for (int r = 0; r < kRows + kTaps - 1; ++r, from += pitch) {
          ANYPAD_UNROLL
          for (int p = 0; p < kPacks; ++p) {
            const Pack cells = load_once(from + p * kPack);
            ANYPAD_UNROLL
            for (int t = 0; t < kTaps; ++t) {
              if (t > r || r - t >= kRows) continue;
              sums[r - t][p] = multiply_add(weights[t], cells, sums[r - t][p]);
            }
          }
        }
      });
    }
    const Index rest = end - at, to_row = w.result_pitch;
    char* to = w.result + row * to_row + at;
    const auto write = [&](auto&& put) ANYPAD_INLINE {
      ANYPAD_UNROLL
      for (int r = 0; r < kRows; ++r, to += to_row) {
        ANYPAD_UNROLL
        for (int p = 0; p < kPacks; ++p)
          put(to + p * kPack, sums[r][p], p + 1 < kPacks ? kPack : rest - p * kPack);
      }
    };
    if (kCanStream && w.streams) return write(stream);
    write([](char* place, Pack pack, Index bytes) ANYPAD_INLINE {
      if (bytes >= kPack) return store(place, pack);
      store_some(place, pack, bytes);
    });
  }

  template <int kRows>
  static void sum_rows(const Windows& w, Index row) {
    Prefetcher ahead(w, row);
    // Streamed vectors must start at a cache line.
    const Index head =
        -reinterpret_cast<std::uintptr_t>(w.result + row * w.result_pitch) % 64 / kItem * kItem;
    Index at = 0;
    for (Index end = w.streams && head < w.bytes ? head : w.bytes; at < w.bytes;
         at = end, end = w.bytes) {
      if constexpr (kRows == 1) {  // It needs more sums to hide the latency of each.
        for (; end - at >= 8 * kPack; at += 8 * kPack) sum_block<1, 8>(w, row, at, end, ahead);
      }
      for (; end - at > (kBlockPacks - 1) * kPack; at += kBlockPacks * kPack) {
        sum_block<kRows, kBlockPacks>(w, row, at, end, ahead);
      }
      for (; kBlockPacks > 2 && end - at > kPack; at += 2 * kPack)
        sum_block<kRows, 2>(w, row, at, end, ahead);
      if (at < end) sum_block<kRows, 1>(w, row, at, end, ahead);
    }
  }

  static void sum(const Windows& w) {
    Index row = 0;
    const bool are_alike = !w.streams || w.result_pitch % 64 == 0;
    for (; are_alike && row + kBlockRows <= w.rows; row += kBlockRows) sum_rows<kBlockRows>(w, row);
    for (; row < w.rows; ++row) sum_rows<1>(w, row);
  }

  // For each tap of a column, adds its cells times the result's, over `kRows` rows.
  template <int kRows, int kTaps, int kSets>
  ANYPAD_INLINE static inline void multiply_rows(const Windows& w, const char* from, Index row,
                                                 Pack (&sums)[kSets][kTaps]) {
    const char *cells = from + row * w.pitch, *result = w.result + row * w.result_pitch;
    const auto add = [&](Index at, auto&& read) ANYPAD_INLINE {
      Pack window[kRows + kTaps - 1];
      ANYPAD_UNROLL
      for (int r = 0; r < kRows + kTaps - 1; ++r) window[r] = read(cells + r * w.pitch + at);
      ANYPAD_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Pack factor = read(result + r * w.result_pitch + at);
        ANYPAD_UNROLL
        for (int t = 0; t < kTaps; ++t)
          sums[r][t] = multiply_add(factor, window[r + t], sums[r][t]);
      }
    };
    Index at = 0;
    for (; at + kPack <= w.bytes; at += kPack) add(at, load_once);
    if (at < w.bytes) add(at, [&](const char* p) { return load_some(p, w.bytes - at); });
  }

  static void multiply(const Windows& w, double* totals) {
    constexpr int kRows = kBlockPacks;  // As many sums fit in the registers.
    for (const Column* column = w.columns; column != w.end; ++column) {
      const char* from = w.planes[column->plane] + column->offset;
      with_length(column->length, [&](auto length) {
        constexpr int kTaps = decltype(length)::value;
        Pack sums[kRows][kTaps] = {};
        Index row = 0;
        for (; row + kRows <= w.rows; row += kRows) multiply_rows<kRows>(w, from, row, sums);
        for (; row < w.rows; ++row) multiply_rows<1>(w, from, row, sums);
        ANYPAD_UNROLL
        for (int t = 0; t < kTaps; ++t, totals += kTotalsPerTap) {
          ANYPAD_UNROLL
          for (int r = 1; r < kRows; ++r) sums[0][t] += sums[r][t];
          T lanes[kLanes];
          store(lanes, sums[0][t]);
          for (int first = 0; first < kLanes; first += kTotalsPerTap) {
            for (int i = 0; i < kTotalsPerTap && i < kLanes; ++i) totals[i] += lanes[first + i];
          }
        }
      });
    }
  }
};

template <class T, class Loops = FilterLoops<T>>
constexpr FilterKernels filter_kernels = {{Loops::template move<false>, Loops::template move<true>},
                                          Loops::sum,
                                          Loops::multiply,
                                          finish_streams};

}  // namespace
}  // namespace anypad
