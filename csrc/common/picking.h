// Picking the entry of an example's mask that the flip estimator inverts.
// pick_flips in lbd_kernels/_ops/dropout/composed.py is the specification.
#pragma once

#include <cmath>
#include <cstdint>

#include "layout.h"
#include "portability.h"

namespace lbd {

constexpr int kPickWindow = 32;
constexpr float kPickLevels = 0x1p24f;
constexpr float kPickFloor = 0.1f;  // Of the window's mean size. It bounds the weights.

struct Draw {
  int64_t start;   // The window's place in the row, or -1 to flip nothing.
  int64_t level;   // Uniform, below kPickLevels.
  int64_t weight;  // What a uniform pick would get.
};

struct Pick {
  int64_t entry;
  float weight;
};

// input(position) gives what the mask multiplies there. The window is read twice, not stored.
template <class Input>
LBD_INLINE Pick pick_flip(const Layout& layout, int64_t example, Draw draw, Input input) {
  const float uniform_weight = float(draw.weight);
  if (draw.start < 0) return {-1, uniform_weight};
  if (layout.channels) return {example * layout.channels + draw.start, uniform_weight};
  const int64_t length = layout.numel / layout.examples, stride = layout.example_stride;
  const int window = length < kPickWindow ? int(length) : kPickWindow;
  const auto position_of = [&](int i) {
    const int64_t place = (draw.start + i) % length;
    return (place / stride * layout.examples + example) * stride + place % stride;
  };

  float sum = 0.0f, live = 0.0f;
  for (int i = 0; i < window; ++i) {
    const float size = fabsf(input(position_of(i)));
    sum += size;
    live += size > 0.0f;
  }
  const float floor = kPickFloor * sum / float(window), total = sum + live * floor;
  float left = total * (float(draw.level) / kPickLevels);
  Pick pick{-1, uniform_weight};
  for (int i = 0; i < window && left >= 0.0f; ++i) {
    const int64_t position = position_of(i);
    if (const float size = fabsf(input(position)); size > 0.0f) {
      pick = {position, uniform_weight * (total / float(window) / (size + floor))};
      left -= size + floor;
    }
  }
  return pick.weight < INFINITY ? pick : Pick{-1, uniform_weight};
}

}  // namespace lbd
