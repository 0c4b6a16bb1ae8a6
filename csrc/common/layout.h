// How the elements of a dense tensor, in memory order, map to mask entries, logits and examples.
// lbd_kernels/_runtime/layout.py works these numbers out and describes them.
#pragma once

#include <cstdint>

namespace lbd {

enum class Dtype { kFloat32, kBfloat16, kFloat16 };

struct Layout {
  int64_t numel;
  int64_t features;
  int64_t inner;
  int64_t examples;
  int64_t example_stride;
  int64_t channels;  // 0 for element masks

  // With channel masks: the length of one channel's area, or of one place's channels.
  int64_t run() const { return inner == 1 ? channels : inner; }
};

}  // namespace lbd
