// From a logit to the keep probability that 16-bit uniforms can realise.
#pragma once

#include <cmath>

#include "../common/portability.h"

namespace lbd {

// sigmoid(keep_logit), rounded to a multiple of 1 / 65,536 other than 0 and 1. NaN stays NaN.
// In float32, two implementations of exp would round some logits to different multiples.
LBD_INLINE float keep_prob(float keep_logit) {
  if (keep_logit != keep_logit) return keep_logit;
  const int level = int(65536.0 / (1.0 + exp(-double(keep_logit))) + 0.5);
  return float(level < 1 ? 1 : level > 65535 ? 65535 : level) * 0x1p-16f;
}

}  // namespace lbd
