// Conversions between float32 and the 16-bit formats, in plain integer code that vectorises.
// Narrowing rounds to nearest, ties to even.
#pragma once

#include <cstdint>
#include <cstring>

#include "portability.h"

namespace lbd {

template <class To, class From>
LBD_INLINE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

LBD_INLINE float from_bfloat16(uint16_t half) { return bit_cast<float>(uint32_t(half) << 16); }

LBD_INLINE uint16_t to_bfloat16(float value) {
  const uint32_t bits = value == value ? bit_cast<uint32_t>(value) : 0x7FC00000u;
  return uint16_t((bits + 0x7FFFu + ((bits >> 16) & 1u)) >> 16);
}

// Between the exponent biases of the two formats, 127 and 15.
constexpr uint32_t kFloat16Rebias = 112u << 23;

LBD_INLINE float from_float16(uint16_t half) {
  const int32_t magnitude = half & 0x7FFF;
  const uint32_t normal = (uint32_t(magnitude) << 13) + kFloat16Rebias;
  const uint32_t subnormal = bit_cast<uint32_t>(float(magnitude) * 0x1p-24f);
  const uint32_t bits = magnitude < 0x0400    ? subnormal
                        : magnitude >= 0x7C00 ? normal + kFloat16Rebias  // infinity or NaN
                                              : normal;
  return bit_cast<float>(bits | (uint32_t(half & 0x8000) << 16));
}

LBD_INLINE uint16_t to_float16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFFFFFFu;
  const float size = bit_cast<float>(magnitude);
  const uint32_t normal = (magnitude - kFloat16Rebias + 0xFFFu + ((magnitude >> 13) & 1u)) >> 13;
  // Floats in [0.5, 1) are 2^-24 apart, as subnormal halves are, so the sum does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(size + 0.5f) - bit_cast<uint32_t>(0.5f);
  const uint32_t half = size < 0x1p-14f   ? subnormal
                        : size < 0x1p16f  ? normal
                        : size == size    ? 0x7C00u
                                          : 0x7E00u;
  return uint16_t(half | ((bits >> 16) & 0x8000u));
}

}  // namespace lbd
