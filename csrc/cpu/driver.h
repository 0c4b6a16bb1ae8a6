// Whole-tensor operations: they cut a tensor into blocks and share these among threads.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels.h"

namespace lbd::cpu {

// The signature of torch_parallel_for in torch's stable C interface. Returns 0 on success.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*body)(int64_t, int64_t, void*), void* context);

struct Executor {
  const Sweeps& sweeps;
  ParallelFor parallel_for;
};

// The table that Noise points to.
std::vector<float> keep_probs(const float* keep_logit, int64_t features);

// All need numel > 0, and throw std::bad_alloc if scratch memory runs out.
void forward(const Executor& executor, const Forward& job);
// Either gradient may be null.
void backward(const Executor& executor, const Backward& job, float* grad_logit, float* grad_bias);
void sample_forward(const Executor& executor, const Sample& job);
void sample_backward(const Executor& executor, const Sample& job);
float kl(const Executor& executor, const Kl& job);
void attention_forward(const Executor& executor, const Attention& job);
void attention_backward(const Executor& executor, const Attention& job);
using NormVectors = NormVector[kNormVectors];
void add_norm_forward(const Executor& executor, const AddNorm& job, const NormVectors& vectors);
void add_norm_backward(const Executor& executor, const AddNorm& job, const NormVectors& vectors,
                       float* grad_logit);

}  // namespace lbd::cpu
