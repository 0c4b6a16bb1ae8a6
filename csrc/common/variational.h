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
  const float both = quick_reciprocal((1.0f + exp_t) * (1.0f + exp_a));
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

// A shorter way, for the paper's k3 of 3/2. With q = |weight| / sigma, exp(t) is q^2 and
// exp(k3 t - k2) is c q^3, where c = exp(-k2). That needs one exponential and one logarithm.
LBD_INLINE bool has_short_way(float q, float log_sigma2) {
  return (q < 0x1p23f) & (fabsf(log_sigma2) < 80.0f);
}

struct ShortKlTerm {
  float r;          // q^2
  float log_rest;   // log(1 + r) less the log of that sum as rounded
  float sigmoid;    // The first term of the KL.
  float slope;      // dKL / dt
  float curvature;  // dKL / dweight, over weight / sigma^2
};

LBD_INLINE ShortKlTerm short_kl_term(float q, float k1, float c) {
  q = q < 0x1p-38f ? 0.0f : q;  // Its cube must not be subnormal.
  const float r = q * q, odds = c * q * r;
  const float both = 1.0f / ((1.0f + r) * (1.0f + odds));
  const float over_r = both * (1.0f + odds), over_odds = both * (1.0f + r);
  const float curvature = over_r + (3.0f * k1 * c * q * over_odds) * over_odds;
  return {r, (r - ((1.0f + r) - 1.0f)) * over_r, k1 * odds * over_odds, 0.5f * r * curvature,
          curvature};
}

}  // namespace lbd
