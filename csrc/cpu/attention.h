// Attention with dropout on its weights. lbd_kernels/reference/attention.py is its specification.
#pragma once

#include <cstdint>

#include "../common/layout.h"

namespace lbd::cpu {

// A [batch, heads, rows, columns] tensor. Strides count elements, and the columns' is 1.
struct Heads {
  void* data;      // May be null, where a job says so.
  int64_t format;  // A Dtype, or kBoolean.
  int64_t batch_stride, head_stride, row_stride;
};

constexpr int64_t kBoolean = 3;
// Queries and keys are each taken this many at a time, so that a tile of scores stays in L1.
constexpr int kTile = 64;

// Python packs these fields in order.
struct Attention {
  int64_t batch, heads, queries, keys, width, value_width;
  int64_t group;  // This many heads share their keys and values.
  int64_t causal;
  double scale;
  Heads query, key, value;
  Heads mask;  // [queries, keys], or null. It may have strides of zero.
  Heads output;  // Forward only.
  float* softmax;  // [batch, heads, queries, 2]: each row's largest score, and one over its sum.
  // Backward only. The keys' and values' have a head for each of the queries'.
  Heads grad_output, grad_query, grad_key, grad_value;
  Heads grad_mask;    // Float32 zeros, or null. Only its heads' stride may not be zero.
  float* grad_logit;  // [batch, heads], to be added up.
  uint64_t noise_key;
  double keep_logit;

  int64_t query_tiles() const { return (queries + kTile - 1) / kTile; }
  // A task of backward owns all that it adds to.
  int64_t batches_in_task() const { return grad_mask.data && !grad_mask.batch_stride ? batch : 1; }
};

}  // namespace lbd::cpu
