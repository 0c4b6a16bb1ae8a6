// Philox4x32-10 (Salmon et al. 2011), and the noise that the masks take from it.
//
// Mask entry p takes 16 bits: the (p % 8)-th half word, low halves first, of
// philox(counter = p / 8, key). Noise so depends on the key and the position alone.
#pragma once

#include <cstdint>

#include "portability.h"

namespace lbd {

constexpr int kPhiloxRounds = 10;
constexpr uint32_t kPhiloxMultiplier0 = 0xD2511F53u;
constexpr uint32_t kPhiloxMultiplier1 = 0xCD9E8D57u;
constexpr uint32_t kPhiloxKeyStep0 = 0x9E3779B9u;
constexpr uint32_t kPhiloxKeyStep1 = 0xBB67AE85u;
constexpr int kDrawsPerCounter = 8;

struct PhiloxWords {
  uint32_t w0, w1, w2, w3;
};

LBD_INLINE uint64_t wide_product(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__  // Left to itself, nvcc follows each one with an addition of zero.
  uint64_t product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
#else
  return uint64_t{a} * b;
#endif
}

LBD_INLINE PhiloxWords philox_round(PhiloxWords c, uint32_t key0, uint32_t key1) {
  const uint64_t product0 = wide_product(c.w0, kPhiloxMultiplier0);
  const uint64_t product1 = wide_product(c.w2, kPhiloxMultiplier1);
  return {uint32_t(product1 >> 32) ^ c.w1 ^ key0, uint32_t(product1),
          uint32_t(product0 >> 32) ^ c.w3 ^ key1, uint32_t(product0)};
}

LBD_INLINE PhiloxWords philox(uint64_t counter, uint64_t key) {
  PhiloxWords c{uint32_t(counter), uint32_t(counter >> 32), 0, 0};
  for (uint32_t round = 0; round < kPhiloxRounds; ++round) {
    c = philox_round(c, uint32_t(key) + round * kPhiloxKeyStep0,
                     uint32_t(key >> 32) + round * kPhiloxKeyStep1);
  }
  return c;
}

}  // namespace lbd
