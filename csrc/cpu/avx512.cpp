// The sweeps for AVX-512 (F, BW, DQ and VL).
//
// With LBD_EMULATE_AVX512, SIMDe stands in for the 512-bit intrinsics, so that the tests can
// run this file on a processor that has only AVX2.
#include "prelude.h"

#ifdef LBD_X86
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 trips over its own header.
#endif
#include <immintrin.h>

#ifdef LBD_EMULATE_AVX512
#define SIMDE_X86_AVX512F_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
LBD_TARGET_BEGIN("avx2,fma,f16c")
#else
LBD_TARGET_BEGIN("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#endif
#include "../common/bernoulli.h"

namespace lbd::cpu::avx512 {

constexpr int kBatch = 256;
typedef float Floats __attribute__((vector_size(64)));

LBD_INLINE Floats load_draws(const uint16_t* bits) {
  typedef int32_t Integers __attribute__((vector_size(64)));
  const __m256i draws = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bits));
#ifdef LBD_EMULATE_AVX512  // SIMDe 0.7 lacks this one intrinsic.
  const Integers integers = __builtin_convertvector(__v16hu(draws), Integers);
#else
  const Integers integers = Integers(_mm512_cvtepu16_epi32(draws));
#endif
  return __builtin_convertvector(integers, Floats);
}

// Each 64-bit lane holds one 32-bit word. The multiply ignores the upper halves, so they are
// left to fill with garbage until the words are packed at the end.
struct Simd {
  using Vector = __m512i;
  using Product = Vector;
  static constexpr int kLanes = 8;

  static LBD_INLINE Vector fill(uint32_t word) { return _mm512_set1_epi32(int(word)); }
  static LBD_INLINE Vector multiply(Vector a, Vector b) { return _mm512_mul_epu32(a, b); }
  static LBD_INLINE Vector high(Vector a) { return _mm512_srli_epi64(a, 32); }
  static LBD_INLINE Vector low(Vector a, bool) { return a; }
  static LBD_INLINE Vector xor3(Vector a, Vector b, Vector c) {
    return _mm512_ternarylogic_epi32(a, b, c, 0x96);
  }
  // In the order that lets store() do without a shuffle across 128-bit lanes.
  static LBD_INLINE Vector counters(uint32_t first) {
    return _mm512_add_epi32(fill(first), _mm512_set_epi64(7, 3, 6, 2, 5, 1, 4, 0));
  }
  static LBD_INLINE void store(Vector w0, Vector w1, Vector w2, Vector w3, uint16_t* bits) {
    Vector* out = reinterpret_cast<Vector*>(bits);
    _mm512_storeu_si512(out, _mm512_unpacklo_epi64(_mm512_unpacklo_epi32(w0, w1),
                                                   _mm512_unpacklo_epi32(w2, w3)));
    _mm512_storeu_si512(out + 1, _mm512_unpacklo_epi64(_mm512_unpackhi_epi32(w0, w1),
                                                       _mm512_unpackhi_epi32(w2, w3)));
  }
};

#include "float16_f16c.inl"
#include "philox_simd.inl"
#include "sweeps.inl"

}  // namespace lbd::cpu::avx512
LBD_TARGET_END

const lbd::cpu::Kernels* lbd::cpu::avx512_kernels() {
  static const Kernels kernels{"avx512", avx512::kSweeps};
  if (!avx2_kernels()) return nullptr;
#ifndef LBD_EMULATE_AVX512
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return nullptr;
  }
#endif
  return &kernels;
}
#else
const lbd::cpu::Kernels* lbd::cpu::avx512_kernels() { return nullptr; }
#endif
