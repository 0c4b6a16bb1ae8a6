// The activations that can be fused before a mask. Loops over them vectorise.
#pragma once

#include <cmath>
#include <cstdint>

#include "elementary.h"
#include "options.h"
#include "portability.h"

namespace lbd {

struct Activated {
  float value, slope;
};

// The normal tail over the density, at t = 1 / (1 + 0.2316419 |x|): formula 26.2.17 of Abramowitz
// and Stegun. The tail is good to 7.5e-8.
LBD_INLINE float tail_ratio(float t) {
  return t * polynomial(t, 0.319381530f, -0.356563782f, 1.781477937f, -1.821255978f, 1.330274429f);
}

// x Phi(x). The tail is a multiple of the density, so the slope needs no second exponential.
LBD_INLINE Activated gelu(float x) {
#if defined(__CUDACC__) || defined(LBD_EMULATE_CUDA)
  // A GPU's exponential is one instruction, and needs no limit on x.
  const float density = 0.398942280f * quick_exp2(-0.721347520f * x * x);
  const float tail = density * tail_ratio(quick_reciprocal(1.0f + 0.2316419f * fabsf(x)));
  const float cdf = x < 0.0f ? tail : 1.0f - tail;
  return {x * cdf, cdf + x * density};
#else
  // |x|, held at 8, where the tail is 6e-16. On floats, GCC would make that a branch and a blend.
  const int32_t bits = bit_cast<int32_t>(x) & 0x7FFFFFFF;
  const float a = bit_cast<float>(bits < 0x41000000 ? bits : 0x41000000);
  const float power = a * a * -0.721347520f;  // Of 2.
  const float shifted = power + 0x1.8p23f;    // Its low bits hold the nearest integer.
  const float f = power - (shifted - 0x1.8p23f);
  const float mantissa = polynomial(f, 0.398942309f, 0.276525632f, 0.0958343921f, 0.0221441431f,
                                    0.00385998317f, 0.000529652476f);
  const float density =
      bit_cast<float>(bit_cast<uint32_t>(mantissa) + (bit_cast<uint32_t>(shifted) << 23));
  const float t = 1.0f / (1.0f + 0.2316419f * a);
  const float ratio = tail_ratio(t);
  const float left = density * (ratio - a) + 0.0f * x;  // The slope at -a, or NaN if x is.
  return {(x < 0.0f ? 0.0f : x) - density * (a * ratio), x < 0.0f ? left : 1.0f - left};
#endif
}

// NaN stays NaN, and lets the gradient through, as in torch.
LBD_INLINE Activated relu(float x) { return {x < 0.0f ? 0.0f : x, x <= 0.0f ? 0.0f : 1.0f}; }

LBD_INLINE Activated activate(Activation activation, float x) {
  return activation == Activation::kGelu   ? gelu(x)
         : activation == Activation::kRelu ? relu(x)
                                           : Activated{x, 1.0f};
}

// As in torch, a dead ReLU stops even an infinite gradient.
LBD_INLINE float chain(float gradient, float slope) {
  return slope == 0.0f ? 0.0f : gradient * slope;
}

}  // namespace lbd
