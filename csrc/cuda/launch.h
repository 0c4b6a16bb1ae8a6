// How Python starts a kernel. Each op's cuda.py picks it, and works out its grid.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>

#ifdef _WIN32
#define LBD_EXPORT extern "C" __declspec(dllexport)
#else
#define LBD_EXPORT extern "C" __attribute__((visibility("default")))
#endif
#define LBD_DEVICE __device__ __forceinline__

namespace lbd::gpu {

constexpr int kThreads = 128;

LBD_DEVICE int64_t thread_number() { return int64_t(blockIdx.x) * kThreads + threadIdx.x; }

LBD_DEVICE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// Python packs this as a row of 8-byte fields, so no job has a narrower one.
template <class Job>
struct Request {
  int64_t threads;
  cudaStream_t stream;
  Job job;
};

// Queues the kernel on the current device, and does not wait. Returns a cudaError_t.
template <class Job>
int launch(void (*kernel)(Job), const char* packed, int size) {
  Request<Job> request;
  if (size != int(sizeof request)) return cudaErrorInvalidValue;
  memcpy(&request, packed, sizeof request);
  const int64_t blocks = (request.threads + kThreads - 1) / kThreads;
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  void* arguments[] = {&request.job};
  // CUDA 12.0 cannot deduce the type.
  return cudaLaunchKernel<void(Job)>(kernel, dim3(unsigned(blocks)), dim3(kThreads), arguments, 0,
                                     request.stream);
}

}  // namespace lbd::gpu

// Defines the kernel <name>_kernel around a device function, and exports its launch as <name>.
#define LBD_KERNEL(name, Job, ...)                                 \
  extern "C" __global__ void __launch_bounds__(lbd::gpu::kThreads) \
      name##_kernel(const __grid_constant__ Job job) {             \
    __VA_ARGS__(job);                                              \
  }                                                                \
  LBD_EXPORT int name(const char* packed, int size) {              \
    return lbd::gpu::launch<Job>(name##_kernel, packed, size);     \
  }
