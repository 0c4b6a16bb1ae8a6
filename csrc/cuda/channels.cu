// A mask entry per example and channel.
//
// An example is [channels, area], with either dimension innermost. Its area is dealt out among
// slabs. Each thread draws the entries that it needs.
#include "dropout.h"

namespace lbd::gpu {

struct Slabs {
  int64_t entries, channels, area;
  int64_t slabs, steps;
  int64_t team_bits;  // 2^this many threads share a slab, unless the channels are innermost.
};

template <class Io>
struct ChannelJob {
  Slabs shape;
  Noise noise;
  Io io;
  SecondPass second;
};

// One thread's share of a sweep: up to `steps` runs of kCount elements, `stride` apart.
// With kLast, the channels are innermost.
template <int kCount, bool kLast>
struct Share {
  static constexpr bool kAcross = kLast && kCount > 1;  // Each lane has its own channel.

  LBD_DEVICE explicit Share(const Slabs& shape) : shape(shape) {
    const uint64_t thread = thread_number();
    if (kLast) {
      const uint64_t columns = shape.channels / kCount, row = thread / columns;
      example = row / shape.slabs, channel = (thread - row * columns) * kCount;
      slab = row - example * shape.slabs;
      entry = example * shape.channels + channel;
      position = (example * shape.area + slab) * shape.channels + channel;
      stride = shape.slabs * shape.channels;
      end = least(position + shape.steps * stride, (example + 1) * shape.area * shape.channels);
    } else {
      const uint64_t team = thread >> shape.team_bits;
      entry = shape.slabs == 1 ? team : team / shape.slabs;
      example = uint64_t(entry) / shape.channels, channel = entry - example * shape.channels;
      const uint32_t step = kCount << shape.team_bits, span = uint32_t(shape.steps) * step;
      const uint32_t own = uint32_t(team) - uint32_t(entry) * uint32_t(shape.slabs);
      const int64_t first = entry * shape.area, offset = uint64_t{own} * span;
      slab = own, stride = step;
      position = first + offset + member() * kCount;
      end = first + least(offset + span, shape.area);
    }
    real = entry < shape.entries;
    if (!real) entry = example = channel = end = 0;
  }

  LBD_DEVICE int member() const { return threadIdx.x & ((1 << shape.team_bits) - 1); }

  // Gives each lane value(i), for the i-th of the thread's entries.
  template <class Value>
  static LBD_DEVICE Lanes<> by_entry(Value value) {
    Lanes<> lanes;
    LBD_EACH_LANE(lane, kGroup) lanes[lane] = kAcross || lane == 0 ? value(lane) : lanes[0];
    return lanes;
  }

  LBD_DEVICE Lanes<> draw(uint64_t key) const {
    if (kAcross) return uniforms(key, entry);
    return by_entry([&](int) { return uniform_at(key, entry); });
  }

  // There is one logit, or one for each channel, or one for each entry.
  LBD_DEVICE Lanes<> keeps(const Noise& noise) const {
    const int64_t first = noise.features == shape.channels ? channel : entry;
    if (noise.features > 1) return by_entry([&](int i) { return noise.keep(first + i); });
    const float shared = noise.keep(0);
    return by_entry([&](int) { return shared; });
  }

  LBD_DEVICE Lanes<> biases(const float* bias) const {
    return by_entry([&](int i) { return bias ? bias[channel + i] : -0.0f; });
  }

  // Single elements go several steps at a time, so that their loads overlap.
  template <class Visit>
  LBD_DEVICE void run(Visit visit) const {
#pragma unroll 1
    for (int64_t p = position; p < end; p += kGroup / kCount * stride) {
      if constexpr (kCount == kGroup) {
        visit(Wide{p});
      } else if constexpr (kLast) {
        visit(Narrow<kGroup, int64_t>{p, end - p, stride});
      } else {
        visit(Narrow<kGroup>{p, int(end - p), int(stride)});
      }
    }
  }

  // Writes finish(i, total) to sums[slab, entry + i]. Every thread must make the call.
  template <class Finish>
  LBD_DEVICE void store_sums(float* sums, const Lanes<>& lanes, Finish finish) const {
    float* to = sums + slab * shape.entries + entry;
    if (kAcross) {
      LBD_EACH_LANE(lane, kGroup) if (real) to[lane] = finish(lane, lanes[lane]);
    } else {
      const float total = team_sum(lane_sum(lanes), 1 << shape.team_bits);
      if (real && member() == 0) *to = finish(0, total);
    }
  }

  const Slabs& shape;
  int64_t entry, example, channel, slab, position, stride, end;
  bool real;
};

template <int kCount, bool kLast, class X, class Y, Form kForm>
LBD_DEVICE void channel_forward(const ChannelJob<Forward>& job) {
  const Share<kCount, kLast> share(job.shape);
  const Lanes<> u = share.draw(job.noise.key.get()), keep = share.keeps(job.noise);
  const int64_t flip = job.second.flips ? job.second.flips[share.example] - share.entry : -1;
  const auto masks = [&](auto uniform_of) {
    return share.by_entry([&](int i) { return mask(uniform_of(i), keep[i], scale_of(keep[i])); });
  };
  const Lanes<> m = masks([&](int i) { return flip == i ? flipped(u[i], keep[i]) : u[i]; });
  const Lanes<> other = masks([&](int i) { return 1.0f - u[i]; });
  const auto bias = share.biases(kForm != kPlain ? job.io.bias : nullptr);
  share.run([&](auto access) {
    store_masked<Y, kForm>(job.io, access, access.template load<X>(job.io.x), bias,
                           [&](bool antithetic) { return antithetic ? other : m; });
  });
}

// The sums are [slabs, entries]. A logit's gradient is linear in g and the gap, so each slab adds
// its share of g, and only the first adds the gap's term.
template <int kCount, bool kLast, class X, class Y, Form kForm>
LBD_DEVICE void channel_backward(const ChannelJob<Backward>& job) {
  const Backward& io = job.io;
  const Share<kCount, kLast> share(job.shape);
  const Lanes<> u = share.draw(job.noise.key.get()), keep = share.keeps(job.noise);
  const Lanes<> m = share.by_entry([&](int i) { return mask(u[i], keep[i], scale_of(keep[i])); });
  const Lanes<> bias = share.biases(kForm != kPlain ? io.bias : nullptr);
  Lanes<> sums{}, bias_sums{};
  share.run([&](auto access) {
    const auto upstream = access.template load<Y>(io.grad_y), x = access.template load<X>(io.x);
    const auto g = store_input_gradient<X, kForm>(io, access, upstream, x, bias, m, bias_sums);
    LBD_EACH_LANE(lane, kGroup) sums[lane] += g[lane];
  });
  if (kForm != kPlain && io.bias_sums) {
    share.store_sums(io.bias_sums, bias_sums, [](int, float total) { return total; });
  }
  if (!io.logit_sums) return;
  const SecondPass& second = job.second;
  const float gap = second.gap && share.slab == 0 ? second.gap[share.example] : 0.0f;
  const int64_t flip = second.flips ? second.flips[share.example] - share.entry : -1;
  const float weight = second.flips ? second.weight[share.example] : 0.0f;
  share.store_sums(io.logit_sums, sums, [&](int i, float g) {
    const float term = logit_gradient(Estimator(second.estimator), u[i], keep[i], m[i], g, gap);
    return flip == i ? term + flip_correction(u[i], keep[i], g, gap, weight) : term;
  });
}

#define LBD_BOTH_WAYS(name, ...)                                                        \
  LBD_KERNEL(channel_forward_##name, ChannelJob<Forward>, channel_forward<__VA_ARGS__>) \
  LBD_KERNEL(channel_backward_##name, ChannelJob<Backward>, channel_backward<__VA_ARGS__>)

// By groups where the innermost rows are aligned, and otherwise by single elements.
#define LBD_CHANNEL_KERNELS(form, ...)                 \
  LBD_BOTH_WAYS(8_first_##form, 8, false, __VA_ARGS__) \
  LBD_BOTH_WAYS(1_first_##form, 1, false, __VA_ARGS__) \
  LBD_BOTH_WAYS(8_last_##form, 8, true, __VA_ARGS__)   \
  LBD_BOTH_WAYS(1_last_##form, 1, true, __VA_ARGS__)

LBD_EACH_PLAIN_FORM(LBD_CHANNEL_KERNELS)
LBD_EACH_FUSED_FORM(LBD_CHANNEL_KERNELS, , kAny)

}  // namespace lbd::gpu
