// Runs a grid on one host thread. Each CUDA thread is a fibre, which runs until it must wait.
//
// Blocks run from the last to the first, and their threads in alternating order, so code that
// lacks a barrier reads what has not been written. A barrier or shuffle that some thread never
// reaches fails the launch.
#include <ucontext.h>

#include <vector>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, gridDim;

// For tests: run only this many of a grid's last blocks, and see where a launch went.
extern "C" {
__attribute__((visibility("default"))) int64_t most_blocks = INT64_MAX;
__attribute__((visibility("default"))) cudaStream_t last_stream;
}

namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024, kStackBytes = 1 << 15;

struct Fibre {
  ucontext_t context;
  std::vector<char> stack;
  bool done;
};

struct Barrier {
  unsigned waiting = 0, passed = 0;
};

Fibre fibres[kMostThreads];
ucontext_t scheduler;
const std::function<void()>* body;
unsigned threads;
bool moved, failed, on_fibres, waited;
Barrier block_barrier, warp_barriers[kMostThreads / kWarp];
float offered[2][kMostThreads];  // A fast thread may offer again before a slow one has read.

void wait(Barrier& barrier, unsigned members) {
  waited = moved = true;
  if (!on_fibres) {
    failed = true;
    return;
  }
  const unsigned passed = barrier.passed;
  if (++barrier.waiting == members) barrier = {0, passed + 1};
  while (barrier.passed == passed) swapcontext(&fibres[threadIdx.x].context, &scheduler);
}

void run_fibre() {
  (*body)();
  fibres[threadIdx.x].done = moved = true;
}

void resume(unsigned thread, bool first) {
  Fibre& fibre = fibres[threadIdx.x = thread];
  if (first) {
    fibre.stack.resize(kStackBytes);
    fibre.done = false;
    getcontext(&fibre.context);
    fibre.context.uc_stack = {fibre.stack.data(), 0, kStackBytes};
    fibre.context.uc_link = &scheduler;
    makecontext(&fibre.context, run_fibre, 0);
  }
  if (!fibre.done) swapcontext(&scheduler, &fibre.context);
}

void run_block() {
  const auto nth = [](unsigned i) { return blockIdx.x % 2 ? threads - 1 - i : i; };
  block_barrier = {};
  for (Barrier& barrier : warp_barriers) barrier = {};
  on_fibres = true;
  waited = false;
  resume(nth(0), true);
  on_fibres = waited;  // If one thread never waits then none may, and plain calls are quicker.
  for (unsigned i = 1; i < threads; ++i) {
    threadIdx.x = nth(i);
    on_fibres ? resume(nth(i), true) : (*body)();
  }
  if (!on_fibres) return;
  do {
    moved = false;
    for (unsigned i = 0; i < threads; ++i) resume(nth(i), false);
  } while (moved);
  for (unsigned i = 0; i < threads; ++i) failed |= !fibres[i].done;
}

}  // namespace

void __syncthreads() { wait(block_barrier, threads); }

float __shfl_xor_sync(unsigned members, float value, int distance) {
  failed |= members != 0xFFFFFFFFu;
  Barrier& barrier = warp_barriers[threadIdx.x / kWarp];
  float* slots = offered[barrier.passed % 2];
  slots[threadIdx.x] = value;
  wait(barrier, kWarp);
  return slots[threadIdx.x ^ distance];
}

cudaError_t run_grid(dim3 grid, dim3 block, cudaStream_t stream, const std::function<void()>& run) {
  if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 || block.x > kMostThreads) {
    return cudaErrorInvalidConfiguration;
  }
  body = &run, gridDim = grid, threads = block.x, last_stream = stream, failed = false;
  for (int64_t i = 0; i < grid.x && i < most_blocks && !failed; ++i) {
    blockIdx.x = grid.x - 1 - i;
    run_block();
  }
  return failed ? cudaErrorLaunchFailure : cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorLaunchFailure          ? "threads did not all reach a barrier"
         : error == cudaErrorInvalidConfiguration ? "invalid configuration argument"
                                                  : "invalid argument";
}
