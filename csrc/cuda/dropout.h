// What element and channel masks share: their operands, and the work around a mask.
#pragma once

#include "../common/activations.h"
#include "../common/keep_prob.h"
#include "noise.h"
#include "reduce.h"

namespace lbd::gpu {

// The output is activation(x + bias) * m + residual. Only x must be given.
struct Forward {
  const void* x;
  void *y, *antithetic;
  const void* residual;
  const float* bias;
  int64_t activation;
};

// The sums are each thread's share of a gradient, which the caller adds up.
struct Backward {
  const void *grad_y, *x;
  void* grad_x;  // This and the next three may be null.
  float *logit_sums, *bias_sums;
  const float* bias;
  int64_t activation;
};

struct Noise {
  const uint64_t* key;
  const float* logits;  // [features], or null for a frozen rate
  double frozen_keep;
  int64_t features;

  LBD_DEVICE float keep(int64_t feature) const {
    return logits ? keep_prob(logits[feature]) : float(frozen_keep);
  }
};

// What the second pass found for each example. Without one, the pointers are null.
struct Evidence {
  int64_t estimator;
  const float* gap;
  const int64_t* flips;
  const float* weight;
};

// The build makes `/` approximate, and the scale must be the same on every backend.
LBD_DEVICE float scale_of(float keep) { return __frcp_rn(keep); }

// A uniform that gives the other mask. keep is never 0 or 1.
LBD_DEVICE float flipped(float u, float keep) { return u < keep ? 1.0f : 0.0f; }

// Replaces x by activation(x + bias), and returns the slopes.
template <int kCount>
LBD_DEVICE Lanes<kCount> activate_lanes(int64_t activation, Lanes<kCount>& x,
                                        const Lanes<kCount>& bias) {
  Lanes<kCount> slopes;
  const auto apply = [&](Activation known) {
    LBD_EACH_LANE(lane, kCount) {
      const Activated result = activate(known, x[lane] + bias[lane]);
      x[lane] = result.value;
      slopes[lane] = result.slope;
    }
  };
  switch (Activation(activation)) {  // Once, and not in each lane.
    case Activation::kGelu:
      apply(Activation::kGelu);
      break;
    case Activation::kRelu:
      apply(Activation::kRelu);
      break;
    default:
      apply(Activation::kNone);
  }
  return slopes;
}

// Reads x once, and writes it under each mask whose output is wanted.
// masks(antithetic) gives the lanes of one mask.
template <class Y, bool kFused, class Access, class Masks>
LBD_DEVICE void store_masked(const Forward& io, Access access, Lanes<Access::kCount> x,
                             const Lanes<Access::kCount>& bias, Masks masks) {
  constexpr int kCount = Access::kCount;
  Lanes<kCount> residual;
  if constexpr (kFused) {
    LBD_EACH_LANE(lane, kCount) residual[lane] = -0.0f;  // Adding it changes no number.
    if (io.residual) residual = access.template load<Y>(io.residual);
    activate_lanes(io.activation, x, bias);
  }
  const auto write = [&](void* output, Lanes<kCount> m) {
    LBD_EACH_LANE(lane, kCount)
    m[lane] = kFused ? x[lane] * m[lane] + residual[lane] : x[lane] * m[lane];
    access.template store<Y>(output, m);
  };
  if (io.y) write(io.y, masks(false));
  if (io.antithetic) write(io.antithetic, masks(true));
}

// Writes grad_x and adds it to bias_sums. Returns g: grad_y times what the mask multiplied.
template <class X, bool kFused, class Access, int kCount>
LBD_DEVICE Lanes<kCount> store_input_gradient(const Backward& io, Access access,
                                              const Lanes<kCount>& upstream, Lanes<kCount> x,
                                              const Lanes<kCount>& bias, const Lanes<kCount>& m,
                                              Lanes<kCount>& bias_sums) {
  Lanes<kCount> gradient;
  LBD_EACH_LANE(lane, kCount) gradient[lane] = upstream[lane] * m[lane];
  if constexpr (kFused) {
    const Lanes<kCount> slopes = activate_lanes(io.activation, x, bias);
    LBD_EACH_LANE(lane, kCount) {
      gradient[lane] = chain(gradient[lane], slopes[lane]);
      if (access.has(lane)) bias_sums[lane] += gradient[lane];
    }
  }
  if (io.grad_x) access.template store<X>(io.grad_x, gradient);
  LBD_EACH_LANE(lane, kCount) x[lane] *= upstream[lane];
  return x;
}

}  // namespace lbd::gpu

// define(name's suffix, the dtype of x, that of the output, kFused) for each form of a sweep.
#define LBD_EACH_FORM(define)                                                                      \
  define(float32_plain, float32, float32, false) define(bfloat16_plain, bfloat16, bfloat16, false) \
      define(float16_plain, float16, float16, false)                                               \
          define(float32_float32, float32, float32, true)                                          \
              define(bfloat16_bfloat16, bfloat16, bfloat16, true)                                  \
                  define(bfloat16_float32, bfloat16, float32, true)                                \
                      define(float16_float16, float16, float16, true)                              \
                          define(float16_float32, float16, float32, true)
