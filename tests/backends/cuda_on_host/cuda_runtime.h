// The part of CUDA that csrc/cuda uses, so that a C++ compiler can build those files unchanged.
// grid.cpp runs their launches.
#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <utility>

#include "../../../csrc/common/half.h"

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(threads)
#define __shared__ static  // Blocks run one after another.

struct dim3 {
  dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};
extern dim3 threadIdx, blockIdx, gridDim;

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
inline uint4 make_uint4(uint32_t x, uint32_t y, uint32_t z, uint32_t w) { return {x, y, z, w}; }

inline float __uint_as_float(uint32_t word) { return lbd::bit_cast<float>(word); }
inline uint32_t __float_as_uint(float value) { return lbd::bit_cast<uint32_t>(value); }
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t picks) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= uint32_t(bytes >> (picks >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
  return word;
}
#define __expf expf

// One host thread runs the whole grid, so memory needs no ordering.
inline void __threadfence() {}
inline float __ldcg(const float* from) { return *from; }
inline float atomicAdd(float* to, float value) { return std::exchange(*to, *to + value); }

void __syncthreads();
float __shfl_xor_sync(unsigned members, float value, int distance);

using cudaStream_t = struct Stream*;
enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorLaunchFailure = 719
};
const char* cudaGetErrorString(cudaError_t error);
cudaError_t run_grid(dim3 grid, dim3 block, cudaStream_t stream, const std::function<void()>& body);

template <class Job>
void call_kernel(void (*kernel)(Job), void* job) {
  static_assert(sizeof(Job) <= 4096);
  kernel(*static_cast<Job*>(job));
}

template <class Kernel>
cudaError_t cudaLaunchKernel(Kernel* kernel, dim3 grid, dim3 block, void** arguments, size_t,
                             cudaStream_t stream) {
  return run_grid(grid, block, stream, [=] { call_kernel(kernel, arguments[0]); });
}
