// The few vector operations that recipes need, for the instruction set being compiled.
#pragma once

#include <cstring>

#include "kernels.h"

#if defined(__AVX2__)
#include <immintrin.h>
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
// widen_*() load as many 16-bit floats as fill a vector with float32.
#if defined(__AVX512VBMI__)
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
#elif defined(__AVX2__)
using Vector = __m128i;  // AVX2 cannot shuffle bytes across its two halves.
inline Vector merge(Vector kept, Vector window, Vector picks) {
  return _mm_blendv_epi8(_mm_shuffle_epi8(window, picks), kept, picks);
}
inline Vector widen_float16(const char* from) { return Vector(_mm_cvtph_ps(_mm_loadu_si64(from))); }
inline Vector widen_bfloat16(const char* from) {
  return _mm_unpacklo_epi16(Vector{}, _mm_loadu_si64(from));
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

}  // namespace
}  // namespace anypad
