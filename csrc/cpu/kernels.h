// What the driver asks of one instruction set: to sweep one block of elements on one thread.
#pragma once

#include <cstdint>

#include "../common/layout.h"
#include "../common/options.h"
#include "../common/variational.h"
#include "add_norm.h"
#include "attention.h"

namespace lbd::cpu {

// Sweeps work through this many elements at a time, so that their scratch stays in L1.
constexpr int kChunk = 512;
// Noise is drawn in batches, and prefetches are slipped into each batch in this many pieces.
constexpr int kPieces = 8;

struct alignas(64) CacheLine {
  float floats[16];
};

struct Noise {
  uint64_t key;
  const float* keep;  // [features]
};

// What is fused around the mask: y = activation(x + bias) * m + residual.
struct Fused {
  Activation activation = Activation::kNone;
  const float* bias = nullptr;  // Element p takes bias[p / bias_stride % biases].
  int64_t biases = 1;
  int64_t bias_stride = 1;
  const void* residual = nullptr;
};

struct Forward {
  Layout layout;
  Dtype dtype;         // of x
  Dtype output_dtype;  // of the outputs and the residual
  Noise noise;
  const void* x;
  void* y;  // either output may be null
  void* antithetic;
  const int64_t* flips;  // [examples]: the entry whose mask y inverts, or -1. May be null.
  Fused fused;
};

// What the second pass found. Without one, the three pointers are null.
struct SecondPass {
  Estimator estimator;
  const float* gap;      // [examples]
  const int64_t* flips;  // [examples], for Estimator::kFlip
  const float* weight;   // [examples], with flips
};

struct Backward {
  Layout layout;
  Dtype dtype;         // of x and grad_x
  Dtype output_dtype;  // of grad_y
  Noise noise;
  const void* grad_y;
  const void* x;
  void* grad_x;  // may be null
  SecondPass second;
  Fused fused;
};

// A block's share of a gradient along an axis: sums[j] belongs to index (first + j) % count.
// Each block has its own, because atomics would make the result depend on scheduling.
struct Partial {
  int64_t first;
  int64_t width;
  float* sums;  // [width], written by the sweep, and then kChunk floats of scratch
};

struct Partials {
  Partial logits, biases;  // The biases' sums are null if their gradient is not wanted.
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

// With element masks, begin is a multiple of kChunk, and the sweeps leave flips to the driver.
// With channel masks, begin and end lie between runs.
struct Sweeps {
  void (*forward)(const Forward&, int64_t begin, int64_t end);
  void (*backward)(const Backward&, int64_t begin, int64_t end, const Partials&);
  void (*sample_forward)(const Sample&, int64_t begin, int64_t end);
  void (*sample_backward)(const Sample&, int64_t begin, int64_t end);
  double (*kl)(const Kl&, int64_t begin, int64_t end);
  void (*attention_forward)(const Attention&, int64_t first_task, int64_t last_task);
  void (*attention_backward)(const Attention&, int64_t first_task, int64_t last_task);
  void (*add_norm_forward)(const AddNorm&, const float* vectors, const RowBlocks&);
  void (*add_norm_backward)(const AddNorm&, const float* vectors, const RowBlocks&, float* shares,
                            double* logit_shares);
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
