// What the driver asks of one instruction set: to sweep one block of elements on one thread.
#pragma once

#include <cstdint>

#include "../common/layout.h"

namespace lbd::cpu {

// Sweeps work through this many elements at a time, so that their scratch stays in L1.
constexpr int kChunk = 512;
// Noise is drawn in batches, and other work is slipped into each batch in this many pieces.
constexpr int kPieces = 8;

struct Noise {
  uint64_t key;
  const float* keep;  // [features]
};

struct Forward {
  Layout layout;
  Dtype dtype;
  Noise noise;
  const void* x;
  void* y;           // either output may be null
  void* antithetic;
};

struct Backward {
  Layout layout;
  Dtype dtype;
  Noise noise;
  const void* grad_y;
  const void* x;
  const float* gap;  // [examples] for ARM, or null for the one-pass gradient
  void* grad_x;      // may be null
};

// A block's share of the logit gradient: sums[j] belongs to feature (first + j) % features.
// Each block has its own, because atomics would make the result depend on scheduling.
struct Partial {
  int64_t first;
  int64_t width;
  float* sums;  // [width], written by the sweep, and then kChunk floats of scratch
};

// begin is a multiple of kChunk.
struct Kernels {
  const char* name;
  void (*forward)(const Forward&, int64_t begin, int64_t end);
  void (*backward)(const Backward&, int64_t begin, int64_t end, const Partial&);
};

// Each is null where this build or this processor lacks the instruction set.
const Kernels* avx512_kernels();
const Kernels* avx2_kernels();
const Kernels* portable_kernels();

}  // namespace lbd::cpu
