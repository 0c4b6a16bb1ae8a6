// The uniforms of a group, or of one entry.
#pragma once

#include "../common/bernoulli.h"
#include "../common/philox.h"
#include "access.h"

namespace lbd::gpu {

static_assert(kGroup == kDrawsPerCounter);

// A call's key is a number, unless a graph must draw it anew. Then it is on the device.
struct Key {
  LBD_DEVICE uint64_t get() const { return on_device ? *on_device : number; }
  uint64_t number;
  const uint64_t* on_device;
};

// `position` is a multiple of kGroup.
LBD_DEVICE Lanes<> uniforms(uint64_t key, int64_t position) {
  const PhiloxWords c = philox(uint64_t(position) / kGroup, key);
  const uint32_t words[] = {c.w0, c.w1, c.w2, c.w3};
  Lanes<> u;
  LBD_EACH_LANE(lane, kGroup) {
    // As uniform(), without a conversion: the bits go at the end of the mantissa of 128.
    const uint32_t bits = __byte_perm(words[lane / 2], 0x43000000, lane % 2 ? 0x7632 : 0x7610);
    u[lane] = __uint_as_float(bits) - (128.0f - 0x1p-17f);
  }
  return u;
}

LBD_DEVICE float uniform_at(uint64_t key, int64_t entry) {
  const PhiloxWords c = philox(uint64_t(entry) / kGroup, key);
  const uint32_t word = entry & 4 ? (entry & 2 ? c.w3 : c.w2) : (entry & 2 ? c.w1 : c.w0);
  return uniform(float(uint16_t(entry & 1 ? word >> 16 : word)));
}

}  // namespace lbd::gpu
