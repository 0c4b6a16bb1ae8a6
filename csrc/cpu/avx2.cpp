// The sweeps for AVX2, with FMA and F16C.
#include "prelude.h"

#ifdef LBD_X86
#include <cpuid.h>
#include <immintrin.h>

LBD_TARGET_BEGIN("avx2,fma,f16c")
#include "../common/bernoulli.h"

namespace lbd::cpu::avx2 {

constexpr int kBatch = 64;
typedef float Floats __attribute__((vector_size(32)));

LBD_INLINE Floats load_draws(const uint16_t* bits) {
  const __m128i draws = _mm_loadu_si128(reinterpret_cast<const __m128i*>(bits));
  return _mm256_cvtepi32_ps(_mm256_cvtepu16_epi32(draws));
}

struct Simd {
  using Vector = __m256i;
  static constexpr int kLanes = 4;

  static LBD_INLINE Vector fill(uint32_t word) { return _mm256_set1_epi32(int(word)); }
  static LBD_INLINE Vector multiply(Vector a, Vector b) { return _mm256_mul_epu32(a, b); }
  static LBD_INLINE Vector high(Vector a) { return _mm256_srli_epi64(a, 32); }
  static LBD_INLINE Vector xor3(Vector a, Vector b, Vector c) {
    return _mm256_xor_si256(a, _mm256_xor_si256(b, c));
  }
  // In the order that lets store() do without a shuffle across 128-bit lanes.
  static LBD_INLINE Vector counters(uint32_t first) {
    return _mm256_add_epi32(fill(first), _mm256_setr_epi64x(0, 2, 1, 3));
  }
  static LBD_INLINE void store(Vector w0, Vector w1, Vector w2, Vector w3, uint16_t* bits) {
    Vector* out = reinterpret_cast<Vector*>(bits);
    _mm256_storeu_si256(out, _mm256_unpacklo_epi64(_mm256_unpacklo_epi32(w0, w1),
                                                   _mm256_unpacklo_epi32(w2, w3)));
    _mm256_storeu_si256(out + 1, _mm256_unpacklo_epi64(_mm256_unpackhi_epi32(w0, w1),
                                                       _mm256_unpackhi_epi32(w2, w3)));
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
