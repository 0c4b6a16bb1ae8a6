// One element of a tensor of any dtype, for work that is no sweep.
#pragma once

#include <cstdint>

#include "../common/half.h"
#include "../common/layout.h"

namespace lbd::cpu {

inline float read(const void* data, Dtype dtype, int64_t p) {
  if (dtype == Dtype::kFloat32) return static_cast<const float*>(data)[p];
  const uint16_t half = static_cast<const uint16_t*>(data)[p];
  return dtype == Dtype::kFloat16 ? from_float16(half) : from_bfloat16(half);
}

inline void write(void* data, Dtype dtype, int64_t p, float value) {
  if (dtype == Dtype::kFloat32) {
    static_cast<float*>(data)[p] = value;
  } else {
    static_cast<uint16_t*>(data)[p] =
        dtype == Dtype::kFloat16 ? to_float16(value) : to_bfloat16(value);
  }
}

}  // namespace lbd::cpu
