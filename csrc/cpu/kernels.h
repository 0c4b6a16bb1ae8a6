// What the driver asks of one instruction set: to sweep one block of elements on one thread.
#pragma once

#include <cstdint>

#include "../common/layout.h"
#include "../common/variational.h"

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

// Forward, the input is the mean and the output is the sample. Backward, they are the sample's
// gradient and the variance's.
struct Sample {
  int64_t numel;
  Dtype dtype;           // of the mean and the sample
  Dtype variance_dtype;
  uint64_t key;
  const void* input;
  const void* variance;
  void* output;
};

struct Kl {
  int64_t numel;
  Dtype dtype;  // of the weight
  KlConstants constants;
  const void* weight;
  const float* log_sigma2;
  float* grad_weight;  // either may be null
  float* grad_log_sigma2;
};

// begin is a multiple of kChunk.
struct Sweeps {
  void (*forward)(const Forward&, int64_t begin, int64_t end);
  void (*backward)(const Backward&, int64_t begin, int64_t end, const Partial&);
  void (*sample_forward)(const Sample&, int64_t begin, int64_t end);
  void (*sample_backward)(const Sample&, int64_t begin, int64_t end);
  double (*kl)(const Kl&, int64_t begin, int64_t end);
};

struct Kernels {
  const char* name;
  Sweeps sweeps;
};

// Each is null where this build or this processor lacks the instruction set.
const Kernels* avx512_kernels();
const Kernels* avx2_kernels();
const Kernels* portable_kernels();

}  // namespace lbd::cpu
