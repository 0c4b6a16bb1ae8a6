// A mask entry per element.
//
// Memory is folded into rows, a whole number of periods of the logits and the bias. Whatever the
// tensor's own width, a column then keeps one of each all the way down, and a group takes exactly
// one Philox call. A thread walks down a band of rows, one group wide.
#include "dropout.h"

namespace lbd::gpu {

// Element p has index p / stride % count.
struct Axis {
  int64_t count, stride;
};

struct Fold {
  int64_t groups;  // in a row
  int64_t steps;   // rows in a band
  int64_t bands;
  int64_t inner;
  Axis biases, examples;
  int64_t examples_per_row, rest_per_row;  // How far a step moves along `examples`.
};

template <class Io>
struct ElementJob {
  Fold fold;
  Extent extent;
  Noise noise;
  Io io;
  SecondPass second;
  float* shared_gradient;  // Of the logit, if there is only one. The logit's sums are then a tally.
};

// A place along an axis, which moves without a division.
struct Cursor {
  LBD_DEVICE void place(Axis axis, int64_t position) {
    index = uint64_t(position) / axis.stride % axis.count;
    offset = uint64_t(position) % axis.stride;
  }

  // By `whole` strides, fewer than the count, and `rest` elements, no more than a stride.
  LBD_DEVICE void advance(Axis axis, int64_t whole, int64_t rest) {
    offset += rest;
    index += whole;
    if (offset >= axis.stride) offset -= axis.stride, ++index;
    if (index >= axis.count) index -= axis.count;
  }

  // The value for each element of the group that starts here.
  LBD_DEVICE Lanes<> spread(Axis axis, const float* values) const {
    Lanes<> lanes;
    const int64_t left = axis.stride - offset;
    const float first = values[index];
    const float* next = values + index;
    int change = left < kGroup ? int(left) : kGroup;  // The next lane with another index.
    LBD_EACH_LANE(lane, kGroup) lanes[lane] = first;
    if (change == kGroup) return lanes;
    const int run = axis.stride < kGroup ? int(axis.stride) : kGroup;
    LBD_EACH_LANE(lane, kGroup - 1) {
      lanes[lane + 1] = lanes[lane];
      if (lane + 1 == change) {
        if (++next == values + axis.count) next = values;
        lanes[lane + 1] = *next;
        change += run;
      }
    }
    return lanes;
  }

  int64_t index = 0, offset = 0;
};

// One thread's share of a sweep, and what stays the same along it.
template <Form kForm>
struct Walk {
  template <class Job>
  LBD_DEVICE explicit Walk(const Job& job) : fold(job.fold), extent(job.extent) {
    const uint64_t band = uint64_t(thread_number()) / fold.groups;
    const int64_t column = (thread_number() - band * fold.groups) * kGroup;
    start = band * fold.steps * fold.groups * kGroup + column;
    key = job.noise.key.get();
    if (job.noise.features > 1) {
      keep = along(Axis{job.noise.features, fold.inner}, job.noise.logits, column);
      LBD_EACH_LANE(lane, kGroup) keep[lane] = job.noise.keep_of(keep[lane]);
      LBD_EACH_LANE(lane, kGroup) scale[lane] = scale_of(keep[lane]);
    } else {
      const float shared = job.noise.keep(0), shared_scale = scale_of(shared);
      LBD_EACH_LANE(lane, kGroup) keep[lane] = shared, scale[lane] = shared_scale;
    }
    LBD_EACH_LANE(lane, kGroup) bias[lane] = -0.0f;
    if (kForm != kPlain && job.io.bias) bias = along(fold.biases, job.io.bias, column);
  }

  static LBD_DEVICE Lanes<> along(Axis axis, const float* values, int64_t column) {
    Cursor cursor;
    cursor.place(axis, column);
    return cursor.spread(axis, values);
  }

  // Calls visit(group) for each of the thread's groups.
  template <class Visit>
  LBD_DEVICE void run(Visit visit) const {
    const int64_t width = fold.groups * kGroup;
    const int64_t end = least(start + fold.steps * width, extent.numel);
#pragma unroll 1
    for (int64_t position = start; position < end; position += width) {
      visit(Group{extent, position});
    }
  }

  LBD_DEVICE Lanes<> masks(const Lanes<>& u, bool antithetic) const {
    Lanes<> m;
    LBD_EACH_LANE(lane, kGroup) {
      m[lane] = mask(antithetic ? 1.0f - u[lane] : u[lane], keep[lane], scale[lane]);
    }
    return m;
  }

  const Fold& fold;
  const Extent& extent;
  int64_t start;
  uint64_t key;
  Lanes<> keep, scale, bias;
};

template <class X, class Y, Form kForm>
LBD_DEVICE void element_forward(const ElementJob<Forward>& job) {
  const Walk<kForm> walk(job);
  walk.run([&](Group group) {
    const Lanes<> x = group.load<X>(job.io.x), u = uniforms(walk.key, group.position);
    store_masked<Y, kForm>(job.io, group, x, walk.bias,
                           [&](bool antithetic) { return walk.masks(u, antithetic); });
  });
}

// After the sweep, a thread for each example writes its flipped element again.
template <class X, class Y, Form kForm>
LBD_DEVICE void element_flips(const ElementJob<Forward>& job) {
  const Fold& fold = job.fold;
  if (thread_number() >= fold.examples.count) return;
  const uint64_t position = job.second.flips[thread_number()];
  if (position >= uint64_t(job.extent.numel)) return;  // It is -1 for none.
  const float keep = job.noise.keep(position / fold.inner % job.noise.features);
  const float u = uniform_at(job.noise.key.get(), position);
  const float m = mask(flipped(u, keep), keep, scale_of(keep));
  Forward io = job.io;
  io.antithetic = nullptr;
  const float bias = io.bias ? io.bias[position / fold.biases.stride % fold.biases.count] : -0.0f;
  const Narrow<1> access{int64_t(position), 1};
  store_masked<Y, kForm>(io, access, access.load<X>(io.x), {bias},
                         [&](bool) { return Lanes<1>{m}; });
}

// A bit for each lane of a group that is its example's flipped entry.
template <bool kStraddles>
LBD_DEVICE unsigned flipped_lanes(Axis examples, Cursor at, const int64_t* flips,
                                  int64_t position) {
  unsigned lanes = 0;
  int64_t first = -at.offset;
#pragma unroll 1
  do {
    const uint64_t lane = uint64_t(flips[at.index] - position);
    if (lane < kGroup) lanes |= 1u << lane;
    if (++at.index == examples.count) at.index = 0;
  } while (kStraddles && (first += examples.stride) < kGroup);
  return lanes;
}

// The gap of each lane's example, and zero past the end of the tensor.
template <bool kStraddles>
LBD_DEVICE Lanes<> gaps_of(Axis examples, Cursor at, const float* gap, Group group) {
  Lanes<> lanes;
  if constexpr (kStraddles) {
    lanes = at.spread(examples, gap);
    if (const int64_t left = group.extent.numel - group.position; left < kGroup) {
      LBD_EACH_LANE(lane, kGroup) lanes[lane] = lane < int(left) ? lanes[lane] : 0.0f;
    }
  } else {
    LBD_EACH_LANE(lane, kGroup) lanes[lane] = gap[at.index];
  }
  return lanes;
}

// It runs once for each example, so it may divide.
static __device__ __noinline__ float correction_at(const ElementJob<Backward>& job,
                                                   int64_t position, float u, float keep, float g) {
  Cursor example;
  example.place(job.fold.examples, position);
  const SecondPass& second = job.second;
  return flip_correction(u, keep, g, second.gap[example.index], second.weight[example.index]);
}

// The sums are [bands, columns].
// With kStraddles, a group may lie in several examples that have gaps.
template <bool kStraddles, class X, class Y, Form kForm>
LBD_DEVICE void element_backward(const ElementJob<Backward>& job) {
  const Backward& io = job.io;
  const SecondPass& second = job.second;
  const Fold& fold = job.fold;
  const Walk<kForm> walk(job);
  Cursor example;
  if (second.gap) example.place(fold.examples, walk.start);
  Lanes<> sums{}, bias_sums{};
  walk.run([&](Group group) {
    const Lanes<> upstream = group.load<Y>(io.grad_y), x = group.load<X>(io.x);
    const Lanes<> u = uniforms(walk.key, group.position), m = walk.masks(u, false);
    const Lanes<> g =
        store_input_gradient<X, kForm>(io, group, upstream, x, walk.bias, m, bias_sums);
    const auto add = [&](Estimator known, const Lanes<>& gap) {
      LBD_EACH_LANE(lane, kGroup) {
        sums[lane] += logit_gradient(known, u[lane], walk.keep[lane], m[lane], g[lane], gap[lane]);
      }
    };
    const Estimator estimator = Estimator(second.estimator);
    if (estimator == Estimator::kOnePass) {
      add(Estimator::kOnePass, {});
    } else if (estimator == Estimator::kFlip) {
      add(Estimator::kFlip, {});
      const unsigned lanes =
          second.flips
              ? flipped_lanes<kStraddles>(fold.examples, example, second.flips, group.position)
              : 0;
      if (lanes) {
        LBD_EACH_LANE(lane, kGroup) {
          if (lanes >> lane & 1) {
            sums[lane] +=
                correction_at(job, group.position + lane, u[lane], walk.keep[lane], g[lane]);
          }
        }
      }
    } else {
      const Lanes<> gap =
          second.gap ? gaps_of<kStraddles>(fold.examples, example, second.gap, group) : Lanes<>{};
      estimator == Estimator::kArm ? add(Estimator::kArm, gap) : add(Estimator::kDisarm, gap);
    }
    example.advance(fold.examples, fold.examples_per_row, fold.rest_per_row);
  });

  const Wide share{thread_number() * kGroup};
  const bool in_a_band = thread_number() < fold.bands * fold.groups;
  if (kForm != kPlain && io.bias_sums && in_a_band) share.store<float>(io.bias_sums, bias_sums);
  if (!io.logit_sums) return;
  if (job.shared_gradient) {
    store_grid_sum(lane_sum(sums), io.logit_sums, job.shared_gradient);
  } else if (in_a_band) {
    share.store<float>(io.logit_sums, sums);
  }
}

#define LBD_ELEMENT_KERNELS(form, ...)                                                            \
  LBD_KERNEL(element_forward_##form, ElementJob<Forward>, element_forward<__VA_ARGS__>)           \
  LBD_KERNEL(element_flips_##form, ElementJob<Forward>, element_flips<__VA_ARGS__>)               \
  LBD_KERNEL(element_backward_##form, ElementJob<Backward>, element_backward<false, __VA_ARGS__>) \
  LBD_KERNEL(element_backward_odd_##form, ElementJob<Backward>, element_backward<true, __VA_ARGS__>)

LBD_EACH_PLAIN_FORM(LBD_ELEMENT_KERNELS)
LBD_EACH_FUSED_FORM(LBD_ELEMENT_KERNELS, , kNoGelu)
LBD_EACH_FUSED_FORM(LBD_ELEMENT_KERNELS, _gelu, kGelu)

}  // namespace lbd::gpu
