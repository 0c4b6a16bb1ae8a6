// Sums across threads, in a fixed order: atomic sums would make results depend on scheduling.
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

// Thread 0 gets the block's total. Two calls need a barrier between them.
LBD_DEVICE float block_sum(float value) {
  __shared__ float warps[kThreads / kWarp];
  value = team_sum(value, kWarp);
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  if (threadIdx.x == 0) {
    LBD_EACH_LANE(i, kThreads / kWarp - 1) value += warps[i + 1];
  }
  return value;
}

// The last block to arrive adds up the blocks' totals, in their order, which saves a launch.
// tally[0] counts arrivals, and is 0 before and after. The totals follow it.
LBD_DEVICE void store_grid_sum(float value, float* tally, float* out) {
  __shared__ bool last;
  value = block_sum(value);
  if (threadIdx.x == 0) {
    tally[1 + blockIdx.x] = value;
    __threadfence();
    last = atomicAdd(tally, 1.0f) == float(gridDim.x - 1);
    __threadfence();
  }
  __syncthreads();
  if (!last) return;
  value = 0.0f;
#pragma unroll 8
  for (unsigned block = threadIdx.x; block < gridDim.x; block += kThreads) {
    value += __ldcg(tally + 1 + block);  // Past this processor's cache, which may be stale.
  }
  value = block_sum(value);
  if (threadIdx.x == 0) *out = value, *tally = 0.0f;
}

}  // namespace lbd::gpu
