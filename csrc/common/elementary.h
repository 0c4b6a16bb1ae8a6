// Elementary functions without branches or calls, so that a loop over them vectorises.
// Each is a minimax polynomial, good to about 2e-7 of the result.
#pragma once

#include <cmath>
#include <cstdint>

#include "half.h"
#include "portability.h"

namespace lbd {

// c0 + c1 x + c2 x^2 + ..., in pairs of terms: half the latency of Horner's rule.
LBD_INLINE float series(float, float, float c0) { return c0; }
LBD_INLINE float series(float x, float, float c0, float c1) { return c0 + c1 * x; }
template <class... Rest>
LBD_INLINE float series(float x, float x2, float c0, float c1, float c2, Rest... rest) {
  return (c0 + c1 * x) + x2 * series(x, x2, c2, rest...);
}
template <class... Coefficients>
LBD_INLINE float polynomial(float x, Coefficients... c) {
  return series(x, x * x, c...);
}

// For finite x >= 2^-126.
LBD_INLINE float log_normal(float x) {
  const int32_t bits = bit_cast<int32_t>(x);
  const int32_t exponent = (bits - 0x3F3504F3) >> 23;  // Leaves a mantissa in [0.707, 1.414).
  const float f = bit_cast<float>(uint32_t(bits) - (uint32_t(exponent) << 23)) - 1.0f;
  return float(exponent) * 0.693147181f +
         f * polynomial(f, 0.99999994f, -0.500003636f, 0.333350599f, -0.249699086f, 0.199001655f,
                        -0.172508314f, 0.162225753f, -0.101068839f);
}

// log(1 + x) for x in [0, 1].
LBD_INLINE float log1p_unit(float x) {
  const float y = x < 0x1p-30f ? 0.0f : x;  // Its square must not be subnormal.
  return x * polynomial(y, 0.999999821f, -0.499974042f, 0.332754791f, -0.244954616f, 0.177452385f,
                        -0.107681662f, 0.0440895967f, -0.0085391989f);
}

// exp(x) for |x| <= 80.
LBD_INLINE float exp_near(float x) {
  const float shifted = x * 1.44269504f + 0x1.8p23f;  // Its low bits hold the nearest integer.
  const float n = shifted - 0x1.8p23f;
  const float f = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // log 2, in two parts
  const float scale = bit_cast<float>((bit_cast<uint32_t>(shifted) << 23) + 0x3F800000u);
  return scale * polynomial(f, 1.00000012f, 0.999999702f, 0.499988943f, 0.166675746f, 0.0419153832f,
                            0.0082976548f);
}

// exp(-x) for x >= 0, and 0 beyond 80: many processors are slow on subnormal numbers.
LBD_INLINE float exp_minus(float x) {
  return exp_near(x > 80.0f ? -80.0f : -x) * (x > 80.0f ? 0.0f : 1.0f);
}

// sin(pi t) and cos(pi t) for |t| <= 1/2. The cosine's error is absolute.
LBD_INLINE float sin_pi(float t) {
  return t *
         polynomial(t * t, 3.14159274f, -5.16770983f, 2.55006981f, -0.598242104f, 0.0775603876f);
}
LBD_INLINE float cos_pi(float t) {
  return polynomial(t * t, 0.99999994f, -4.93479061f, 4.05836916f, -1.33161199f, 0.219169602f);
}

// On a GPU each is one instruction, good to two units in the last place, and flushes subnormals.
LBD_INLINE float quick_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1.0f / x;
#endif
}

LBD_INLINE float quick_exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

}  // namespace lbd
