// The formulas of Learnable Bernoulli Dropout for one mask entry.
// lbd_kernels/reference/bernoulli.py is their specification.
//
// T is float, or a vector of floats in the notation of GCC and Clang.
#pragma once

#include "options.h"
#include "portability.h"

namespace lbd {

// The midpoint of one of 65,536 equal cells of (0, 1). Exact in float32, as is 1 - u.
template <class T>
LBD_INLINE T uniform(T bits) {
  return bits * 0x1p-16f + 0x1p-17f;
}

// m = [u < keep] / keep, where scale is 1 / keep. Compared this way round, a NaN rate shows.
template <class T>
LBD_INLINE T mask(T u, T keep, T scale) {
  return u >= keep ? T{} : scale;
}

// Philox leaves a CPU's divider idle, so dividing costs no more than a table of scales would.
template <class T>
LBD_INLINE T mask(T u, T keep) {
  return mask(u, keep, 1.0f / keep);
}

// [u > 1 - keep] / keep.
template <class T>
LBD_INLINE T antithetic_mask(T u, T keep) {
  return mask(1.0f - u, keep);
}

// The mask that the entry did not get.
LBD_INLINE float flipped_mask(float u, float keep) { return u < keep ? 0.0f : 1.0f / keep; }

// g is grad_y * x, summed over the elements that share the entry. ARM's first term is Algorithm 1
// of Boluki et al. 2020, and DisARM's is from Dong et al. 2020. Their second comes through the
// 1 / keep in m.
template <class T>
LBD_INLINE T logit_gradient(Estimator estimator, T u, T keep, T m, T g, T gap) {
  if (estimator == Estimator::kOnePass) return (0.5f - 0.5f * m) * g;
  const T drop = 1.0f - keep;
  if (estimator == Estimator::kFlip) return (drop - drop * m) * g;
  if (estimator == Estimator::kArm) return gap * (u - 0.5f) - drop * m * g;
  const T step = 0.5f * (keep > drop ? keep : drop);
  return gap * ((u > drop ? step : T{}) - (u < keep ? step : T{})) - drop * m * g;
}

// What the flipped entry adds to logit_gradient: the error of the linear guess at its effect,
// times `weight`, which is one over its chance of being flipped.
LBD_INLINE float flip_correction(float u, float keep, float g, float gap, float weight) {
  return weight * (1.0f - keep) * ((u < keep ? -keep : keep) * gap - g);
}

}  // namespace lbd
