// The few vector operations that recipes need, for the instruction set being compiled.
#pragma once

#include <cstring>

#include "kernels.h"

// Test for every feature: a user's own flags, such as -mavx2 alone, may give the baseline build
// only part of what an instruction set needs.
#if defined(__AVX2__) && defined(__F16C__)
#include <immintrin.h>
#define ANYPAD_AVX2
#define ANYPAD_VECTORS
#elif defined(__aarch64__)
#include <arm_neon.h>
#define ANYPAD_VECTORS
#endif

namespace anypad {
namespace {

template <class T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// merge() replaces each byte of `kept` by the byte of `window` that its pick names, if any.
// merge_words() does the same where the picks name whole four-byte words, which may be quicker.
// widen_*() load as many 16-bit floats as fill a vector with float32.
#if defined(ANYPAD_AVX2) && defined(__AVX512VBMI__)
using Vector = __m512i;
inline Vector merge(Vector kept, Vector window, Vector picks) {
  return _mm512_permutex2var_epi8(kept, picks, window);
}
inline Vector widen_float16(const char* from) {
  return Vector(_mm512_cvtph_ps(load<__m256i>(from)));
}
inline Vector widen_bfloat16(const char* from) {
  return _mm512_slli_epi32(_mm512_cvtepu16_epi32(load<__m256i>(from)), 16);
}
#elif defined(ANYPAD_AVX2)
using Vector = __m256i;
// AVX2 shuffles bytes only within each 128-bit half, so shuffle from each half and blend the two.
inline Vector merge(Vector kept, Vector window, Vector picks) {
  const Vector low = _mm256_shuffle_epi8(_mm256_permute2x128_si256(window, window, 0x00), picks);
  const Vector high = _mm256_shuffle_epi8(_mm256_permute2x128_si256(window, window, 0x11), picks);
  return _mm256_blendv_epi8(_mm256_blendv_epi8(low, high, _mm256_slli_epi16(picks, 3)), kept,
                            picks);
}
#define ANYPAD_MERGE_WORDS
inline Vector merge_words(Vector kept, Vector window, Vector picks) {
  const Vector taken = _mm256_permutevar8x32_epi32(window, _mm256_srli_epi32(picks, 2));
  return _mm256_blendv_epi8(taken, kept, picks);
}
inline Vector widen_float16(const char* from) {
  return Vector(_mm256_cvtph_ps(load<__m128i>(from)));
}
inline Vector widen_bfloat16(const char* from) {
  return _mm256_slli_epi32(_mm256_cvtepu16_epi32(load<__m128i>(from)), 16);
}
#elif defined(__aarch64__)
using Vector = uint8x16_t;
inline Vector merge(Vector kept, Vector window, Vector picks) {
  return vqtbx1q_u8(kept, window, picks ^ kTake);
}
inline Vector widen_float16(const char* from) {
  return Vector(vcvt_f32_f16(load<float16x4_t>(from)));
}
inline Vector widen_bfloat16(const char* from) {
  return Vector(vshll_n_u16(load<uint16x4_t>(from), 16));
}
#endif

// These touch only the first `count` bytes, of at most one vector.
#if defined(ANYPAD_AVX2) && defined(__AVX512VBMI__)
inline __mmask64 first_bytes(Index count) { return count ? ~0ull >> (64 - count) : 0; }
inline Vector load_first(const char* from, Index count) {
  return _mm512_maskz_loadu_epi8(first_bytes(count), from);
}
inline void store_first(char* to, Vector vector, Index count) {
  _mm512_mask_storeu_epi8(to, first_bytes(count), vector);
}
#elif defined(ANYPAD_VECTORS)
// Two moves of one size, which may overlap, cover up to twice that size.
template <Index kSize = 16>
void copy_first(char* to, const char* from, Index count) {
  if (count >= kSize) {
    std::memcpy(to, from, kSize);
    std::memcpy(to + count - kSize, from + count - kSize, kSize);
  } else if constexpr (kSize > 1) {
    copy_first<kSize / 2>(to, from, count);
  }
}
inline Vector load_first(const char* from, Index count) {
  if (count == sizeof(Vector)) return load<Vector>(from);
  char bytes[sizeof(Vector)] = {};
  copy_first(bytes, from, count);
  return load<Vector>(bytes);
}
inline void store_first(char* to, Vector vector, Index count) {
  copy_first(to, reinterpret_cast<const char*>(&vector), count);
}
#endif

#if defined(ANYPAD_VECTORS) && !defined(ANYPAD_MERGE_WORDS)
inline Vector merge_words(Vector kept, Vector window, Vector picks) {
  return merge(kept, window, picks);
}
#endif

}  // namespace
}  // namespace anypad
