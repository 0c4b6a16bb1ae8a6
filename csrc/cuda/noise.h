// The uniforms of a group, or of one entry.
#pragma once

#include "../common/bernoulli.h"
#include "../common/philox.h"
#include "access.h"

namespace lbd::gpu {

static_assert(kGroup == kDrawsPerCounter);

// `position` is a multiple of kGroup.
LBD_DEVICE Lanes<> uniforms(uint64_t key, int64_t position) {
  const PhiloxWords c = philox(uint64_t(position) / kGroup, key);
  const uint32_t words[] = {c.w0, c.w1, c.w2, c.w3};
  Lanes<> u;
  LBD_EACH_LANE(lane, kGroup) u[lane] = uniform(float(uint16_t(words[lane / 2] >> lane % 2 * 16)));
  return u;
}

LBD_DEVICE float uniform_at(uint64_t key, int64_t entry) {
  const PhiloxWords c = philox(uint64_t(entry) / kGroup, key);
  const uint32_t word = entry & 4 ? (entry & 2 ? c.w3 : c.w2) : (entry & 2 ? c.w1 : c.w0);
  return uniform(float(uint16_t(entry & 1 ? word >> 16 : word)));
}

}  // namespace lbd::gpu
