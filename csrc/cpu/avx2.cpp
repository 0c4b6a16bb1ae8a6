// The sweeps for AVX2, with FMA and F16C.
#include "prelude.h"

#ifdef LBD_X86
#include <cpuid.h>
#include <immintrin.h>

LBD_TARGET_BEGIN("avx2,fma,f16c")
#include "../common/bernoulli.h"

namespace lbd::cpu::avx2 {

constexpr int kBatch = 128;
typedef float Floats __attribute__((vector_size(32)));

LBD_INLINE Floats load_draws(const uint16_t* bits) {
  const __m128i draws = _mm_loadu_si128(reinterpret_cast<const __m128i*>(bits));
  return _mm256_cvtepi32_ps(_mm256_cvtepu16_epi32(draws));
}

// A word in each 32-bit lane. That takes as many instructions as one in each 64-bit lane, but half
// the registers, so twice the counters are in flight. On Zen 3 Philox takes a quarter less time.
//
// high() swaps the middle two lanes of every four, and low() does not. A round joins the high words
// to the low ones of the round before, which are by then one swap behind too.
struct Simd {
  using Vector = __m256i;
  static constexpr int kLanes = 8;
  struct Product {
    Vector even, odd;
  };

  static LBD_INLINE Vector fill(uint32_t word) { return _mm256_set1_epi32(int(word)); }
  static LBD_INLINE Product multiply(Vector a, Vector b) {
    return {_mm256_mul_epu32(a, b), _mm256_mul_epu32(_mm256_srli_epi64(a, 32), b)};
  }
  static LBD_INLINE Vector high(Product p) {
    return Vector(_mm256_shuffle_ps(__m256(p.even), __m256(p.odd), 0xDD));
  }
  static LBD_INLINE Vector low(Product p, bool last_round) {
    return last_round ? Vector(_mm256_shuffle_ps(__m256(p.even), __m256(p.odd), 0x88))
                      : _mm256_blend_epi32(p.even, _mm256_slli_epi64(p.odd, 32), 0xAA);
  }
  static LBD_INLINE Vector xor3(Vector a, Vector b, Vector c) {
    return _mm256_xor_si256(a, _mm256_xor_si256(b, c));
  }
  // In the order that lets store() do without a shuffle across 128-bit lanes.
  static LBD_INLINE Vector counters(uint32_t first) {
    return _mm256_add_epi32(fill(first), _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
  }
  static LBD_INLINE void store(Vector w0, Vector w1, Vector w2, Vector w3, uint16_t* bits) {
    Vector* out = reinterpret_cast<Vector*>(bits);
    const Vector a = _mm256_unpacklo_epi32(w0, w1), b = _mm256_unpacklo_epi32(w2, w3);
    const Vector c = _mm256_unpackhi_epi32(w0, w1), d = _mm256_unpackhi_epi32(w2, w3);
    _mm256_storeu_si256(out, _mm256_unpacklo_epi64(a, b));
    _mm256_storeu_si256(out + 1, _mm256_unpackhi_epi64(a, b));
    _mm256_storeu_si256(out + 2, _mm256_unpacklo_epi64(c, d));
    _mm256_storeu_si256(out + 3, _mm256_unpackhi_epi64(c, d));
  }
};

#include "float16_f16c.inl"
#include "philox_simd.inl"
#include "sweeps.inl"

}  // namespace lbd::cpu::avx2
LBD_TARGET_END

const lbd::cpu::Kernels* lbd::cpu::avx2_kernels() {
  static const Kernels kernels{"avx2", avx2::kSweeps};
  __builtin_cpu_init();  // This runs while the library loads.
  unsigned eax, ebx, ecx, edx;  // Older compilers cannot ask for F16C by name.
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? &kernels
                                                                                 : nullptr;
}
#else
const lbd::cpu::Kernels* lbd::cpu::avx2_kernels() { return nullptr; }
#endif
