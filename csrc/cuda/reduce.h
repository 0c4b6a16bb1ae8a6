// Sums across threads, in a fixed order: atomics would make results depend on scheduling.
// Every thread of the block must make the call.
#pragma once

#include "access.h"

namespace lbd::gpu {

constexpr int kWarp = 32;

template <int kCount>
LBD_DEVICE float lane_sum(const Lanes<kCount>& lanes) {
  float total = lanes[0];
  LBD_EACH_LANE(lane, kCount - 1) total += lanes[lane + 1];
  return total;
}

// Over each run of `team` threads, a power of two up to kWarp. All of them get the result.
LBD_DEVICE float team_sum(float value, int team) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    if (distance < team) value += __shfl_xor_sync(0xFFFFFFFFu, value, distance);
  }
  return value;
}

// Writes the block's total to totals[blockIdx.x]. A kernel may call this once.
LBD_DEVICE void store_block_sum(float value, float* totals) {
  __shared__ float warps[kThreads / kWarp];
  value = team_sum(value, kWarp);
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  if (threadIdx.x == 0) {
    LBD_EACH_LANE(i, kThreads / kWarp - 1) value += warps[i + 1];
    totals[blockIdx.x] = value;
  }
}

}  // namespace lbd::gpu
