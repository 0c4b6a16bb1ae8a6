// The formulas of Learnable Bernoulli Dropout for one mask entry.
// lbd_kernels/reference/bernoulli.py is their specification.
//
// T is float, or a vector of floats in the notation of GCC and Clang.
#pragma once

#include "portability.h"

namespace lbd {

// The midpoint of one of 65,536 equal cells of (0, 1). Exact in float32, as is 1 - u.
template <class T>
LBD_INLINE T uniform(T bits) {
  return bits * 0x1p-16f + 0x1p-17f;
}

// m = [u < keep] / keep. Compared this way round, a NaN rate shows.
// Beside Philox the divider is idle, so dividing costs about what a table of scales would.
template <class T>
LBD_INLINE T mask(T u, T keep) {
  return u >= keep ? T{} : 1.0f / keep;
}

// [u > 1 - keep] / keep.
template <class T>
LBD_INLINE T antithetic_mask(T u, T keep) {
  return mask(1.0f - u, keep);
}

// g is grad_y * x, summed over the elements that share the entry. The first term is
// Algorithm 1 of Boluki et al. 2020; the second comes through the 1 / keep in m.
template <class T>
LBD_INLINE T arm_gradient(T u, T keep, T m, T g, T gap) {
  return gap * (u - 0.5f) - (1.0f - keep) * m * g;
}

template <class T>
LBD_INLINE T one_pass_gradient(T m, T g) {
  return (0.5f - 0.5f * m) * g;
}

}  // namespace lbd
