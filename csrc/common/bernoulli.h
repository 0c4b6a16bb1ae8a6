// The formulas of Learnable Bernoulli Dropout for one mask entry.
// lbd_kernels/reference/bernoulli.py is their specification.
#pragma once

#include <cmath>
#include <cstdint>

#include "portability.h"

namespace lbd {

constexpr float kLevels = 65536.0f;

// The midpoint of one of 65,536 equal cells of (0, 1). Exact in float32, as is 1 - u.
LBD_INLINE float uniform(uint16_t bits) {
  return float(bits) * (1.0f / kLevels) + 0.5f / kLevels;
}

// sigmoid(keep_logit), rounded to a cell boundary other than 0 and 1. NaN stays NaN.
// In float32, two implementations of exp would round some logits to different cells.
LBD_INLINE float keep_prob(float keep_logit) {
  if (keep_logit != keep_logit) return keep_logit;
  const int level = int(kLevels / (1.0 + exp(-double(keep_logit))) + 0.5);
  return float(level < 1 ? 1 : level > 65535 ? 65535 : level) / kLevels;
}

// m = [u < keep] / keep, given scale = 1 / keep. The comparison lets a NaN scale through.
LBD_INLINE float mask(float u, float keep, float scale) { return u >= keep ? 0.0f : scale; }

// [u > 1 - keep] / keep.
LBD_INLINE float antithetic_mask(float u, float keep, float scale) {
  return mask(1.0f - u, keep, scale);
}

// g is grad_y * x, summed over the elements that share the entry. The first term is
// Algorithm 1 of Boluki et al. 2020; the second comes through the 1 / keep in m.
LBD_INLINE float arm_gradient(float u, float keep, float m, float g, float gap) {
  return gap * (u - 0.5f) - (1.0f - keep) * m * g;
}

LBD_INLINE float one_pass_gradient(float m, float g) { return (0.5f - 0.5f * m) * g; }

}  // namespace lbd
