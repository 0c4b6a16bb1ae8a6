// The formulas of variational dropout for one activation or weight.
// lbd_kernels/reference/variational.py is their specification.
#pragma once

#include <cmath>

#include "elementary.h"
#include "portability.h"

namespace lbd {

struct NormalPair {
  float even, odd;
};

// Box-Muller: radius * (cos, sin)(2 pi v), where radius = sqrt(-2 log u).
LBD_INLINE NormalPair normal_pair(float u, float v) {
  const float radius = sqrtf(-2.0f * log_normal(u));
  const float half_turns = 1.0f - 2.0f * v;
  const float t = fabsf(half_turns) - 0.5f;
  return {radius * sin_pi(t), copysignf(radius, half_turns) * cos_pi(t)};
}

// No variance means no noise and no gradient. Compared this way round, a NaN shows.
LBD_INLINE float sample(float mean, float variance, float eps) {
  return mean + eps * sqrtf(variance <= 0.0f ? 0.0f : variance);
}

LBD_INLINE float variance_gradient(float grad_y, float variance, float eps) {
  const float gradient = 0.5f * grad_y * eps / sqrtf(fabsf(variance));
  return variance <= 0.0f ? 0.0f : gradient;
}

// KL = k1 sigmoid(k3 t - k2) + softplus(t) / 2, where t = -log_alpha.
struct KlConstants {
  float k1, k2, k3;
};

struct KlTerm {
  float kl;
  float slope;  // dKL / dt
};

constexpr float kSmallestNormal = 0x1p-126f;

// A subnormal weight counts as zero.
LBD_INLINE float minus_log_alpha(float weight, float log_sigma2) {
  const float size = fabsf(weight);
  const float log_size = size < kSmallestNormal ? -1e30f : log_normal(size);
  return 2.0f * log_size - log_sigma2 + (weight - weight);  // The last term lets a NaN through.
}

// Takes exp_t = exp(-|t|) and exp_a = exp(-|a|) with a = k3 t - k2, so that nothing overflows.
LBD_INLINE KlTerm kl_term(float t, float a, float exp_t, float exp_a, KlConstants k) {
  const float both = 1.0f / ((1.0f + exp_t) * (1.0f + exp_a));
  const float upper_t = both * (1.0f + exp_a), upper_a = both * (1.0f + exp_t);
  const float lower_a = upper_a * exp_a;
  const float softplus = (t < 0.0f ? 0.0f : t) + log1p_unit(exp_t);
  return {k.k1 * (a < 0.0f ? lower_a : upper_a) + 0.5f * softplus,
          k.k1 * k.k3 * upper_a * lower_a + 0.5f * upper_t * (t < 0.0f ? exp_t : 1.0f)};
}

// The slope vanishes as the weight's square does.
LBD_INLINE float kl_weight_gradient(float weight, float slope) {
  return 2.0f * slope / (fabsf(weight) < kSmallestNormal ? 1.0f : weight);
}

}  // namespace lbd
