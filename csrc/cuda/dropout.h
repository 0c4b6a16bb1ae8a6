// What element and channel masks share: their operands, and the work around a mask.
#pragma once

#include "../common/activations.h"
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
  Key key;
  const float* logits;  // [features], or null for a frozen rate
  double frozen_keep;
  int64_t features;
  const float* boundaries;  // From lbd_kernels/_runtime/workspace.py.

  // The result of cpu/keep_prob.h, without float64, in which most GPUs are slow. A quick sigmoid
  // leaves two levels to choose from, and a table has the logit at which one becomes the other.
  LBD_DEVICE float keep_of(float logit) const {
    const float guess = 65536.0f * quick_reciprocal(1.0f + quick_exp2(-1.44269504f * logit));
    const float lower = floorf(fminf(fmaxf(guess, 1.0f), 65534.0f));
    const float level = logit >= boundaries[int(lower)] ? lower + 1.0f : lower;
    return logit != logit ? logit : level * 0x1p-16f;
  }

  LBD_DEVICE float keep(int64_t feature) const {
    return logits ? keep_of(logits[feature]) : float(frozen_keep);
  }
};

// What the second pass found for each example. Without one, the pointers are null.
struct SecondPass {
  int64_t estimator;
  const float* gap;
  const int64_t* flips;
  const float* weight;
};

// The build makes `/` approximate, and the scale must be the same on every backend. One step of
// Newton's method rounds it correctly. That is __frcp_rn, without its branch for extreme numbers.
LBD_DEVICE float scale_of(float keep) {
  const float guess = quick_reciprocal(keep);
  return fmaf(guess, -fmaf(keep, guess, -1.0f), guess);
}

// Which fused steps a kernel has code for. The GELU's would cost the others registers.
enum Form { kPlain, kAny, kGelu, kNoGelu };

// A uniform that gives the other mask. keep is never 0 or 1.
LBD_DEVICE float flipped(float u, float keep) { return u < keep ? 1.0f : 0.0f; }

// Replaces x by activation(x + bias), and returns the slopes.
template <Form kForm, int kCount>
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
  // Chosen once, and not in each lane.
  if (kForm == kGelu || (kForm == kAny && Activation(activation) == Activation::kGelu)) {
    apply(Activation::kGelu);
  } else if (Activation(activation) == Activation::kRelu) {
    apply(Activation::kRelu);
  } else {
    apply(Activation::kNone);
  }
  return slopes;
}

// Reads x once, and writes it under each mask whose output is wanted.
// masks(antithetic) gives the lanes of one mask.
template <class Y, Form kForm, class Access, class Masks>
LBD_DEVICE void store_masked(const Forward& io, Access access, Lanes<Access::kCount> x,
                             const Lanes<Access::kCount>& bias, Masks masks) {
  constexpr int kCount = Access::kCount;
  Lanes<kCount> residual;
  if constexpr (kForm != kPlain) {
    LBD_EACH_LANE(lane, kCount) residual[lane] = -0.0f;  // Adding it changes no number.
    if (io.residual) residual = access.template load<Y>(io.residual);
    activate_lanes<kForm>(io.activation, x, bias);
  }
  const auto write = [&](void* output, Lanes<kCount> m) {
    LBD_EACH_LANE(lane, kCount) {
      m[lane] = kForm == kPlain ? x[lane] * m[lane] : x[lane] * m[lane] + residual[lane];
    }
    access.template store<Y>(output, m);
  };
  if (io.y) write(io.y, masks(false));
  if (io.antithetic) write(io.antithetic, masks(true));
}

// Writes grad_x and adds it to bias_sums. Returns g: grad_y times what the mask multiplied.
template <class X, Form kForm, class Access, int kCount>
LBD_DEVICE Lanes<kCount> store_input_gradient(const Backward& io, Access access,
                                              const Lanes<kCount>& upstream, Lanes<kCount> x,
                                              const Lanes<kCount>& bias, const Lanes<kCount>& m,
                                              Lanes<kCount>& bias_sums) {
  Lanes<kCount> gradient;
  LBD_EACH_LANE(lane, kCount) gradient[lane] = upstream[lane] * m[lane];
  if constexpr (kForm != kPlain) {
    const Lanes<kCount> slopes = activate_lanes<kForm>(io.activation, x, bias);
    LBD_EACH_LANE(lane, kCount) {
      gradient[lane] =
          kForm == kGelu ? gradient[lane] * slopes[lane] : chain(gradient[lane], slopes[lane]);
      bias_sums[lane] += gradient[lane];
    }
  }
  if (io.grad_x) access.template store<X>(io.grad_x, gradient);
  LBD_EACH_LANE(lane, kCount) x[lane] *= upstream[lane];
  return x;
}

}  // namespace lbd::gpu

// Each calls define(name's suffix, the dtype of x, that of the output, the form).
// clang-format off
#define LBD_EACH_PLAIN_FORM(define)                   \
  define(float32_plain, float32, float32, kPlain)     \
  define(bfloat16_plain, bfloat16, bfloat16, kPlain)  \
  define(float16_plain, float16, float16, kPlain)

#define LBD_EACH_FUSED_FORM(define, suffix, form)             \
  define(float32_float32##suffix, float32, float32, form)     \
  define(bfloat16_bfloat16##suffix, bfloat16, bfloat16, form) \
  define(bfloat16_float32##suffix, bfloat16, float32, form)   \
  define(float16_float16##suffix, float16, float16, form)     \
  define(float16_float32##suffix, float16, float32, form)
// clang-format on
