// The activations that can be fused before a mask. Loops over them vectorise.
#pragma once

#include <cmath>

#include "elementary.h"
#include "options.h"
#include "portability.h"

namespace lbd {

struct Activated {
  float value, slope;
};

// x Phi(x). The normal tail is formula 26.2.17 of Abramowitz and Stegun, good to 7.5e-8.
// It is a multiple of the density, so the slope needs no second exponential.
LBD_INLINE Activated gelu(float x) {
  const float t = 1.0f / (1.0f + 0.2316419f * fabsf(x));
  const float density = 0.398942280f * exp_minus(0.5f * x * x);
  const float tail = density * t *
                     polynomial(t, 0.319381530f, -0.356563782f, 1.781477937f, -1.821255978f,
                                1.330274429f);
  const float cdf = x < 0.0f ? tail : 1.0f - tail;
  return {x * cdf, cdf + x * density};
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
