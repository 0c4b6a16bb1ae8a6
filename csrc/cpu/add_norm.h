// Dropout, add and norm: what the driver gives the sweeps.
#pragma once

#include <cstdint>

#include "../common/layout.h"

namespace lbd::cpu {

// sum = (x + bias) * m + residual, and y = norm(sum) * weight + shift along each row.
struct AddNorm {
  // The row of the other tensors that goes with a row of x and grad_x, which may be transposed.
  int64_t partner(int64_t row) const {
    return outer == 1 ? row : row % outer * (rows / outer) + row / outer;
  }

  int64_t rows, width, outer;
  Dtype dtype;         // of x and grad_x
  Dtype sum_dtype;     // of the sum, the residual and its gradient
  Dtype output_dtype;  // of y and grad_y
  bool centred;        // LayerNorm, and not RMSNorm
  float eps;
  uint64_t key;
  float keep;
  const void* x;  // In backward it is null, unless the logit's gradient is wanted.
  void* sum;
  void* y;         // In backward, its gradient.
  void* residual;  // In backward, its gradient. May be null.
  void* grad_x;    // may be null
  bool sums_bias;  // The bias's gradient is wanted.
};

// The bias, the weight and the shift lie in this order, a row of floats for each. So do a block's
// shares of their gradients.
constexpr int kNormVectors = 3;

// One of those three, as the caller has it. Either address may be null.
struct NormVector {
  Dtype dtype;
  const void* values;
  void* gradient;
};

// What one thread sweeps: some blocks, each of `rows` rows of x.
struct RowBlocks {
  int64_t first, last, rows;
};

}  // namespace lbd::cpu
