// A mask entry per example and channel.
//
// One kernel draws the entries into a table, and a second sweeps the tensor. An example is
// [channels, area], with either dimension innermost. Its area is dealt out among slabs.
#include "dropout.h"

namespace lbd::gpu {

struct EntryJob {
  int64_t entries, channels;
  Noise noise;
  Evidence evidence;
  float* table;       // [2, entries]
  float* logit_sums;  // [entries], or null
};

// The table gets both masks.
LBD_DEVICE void draw_masks(const EntryJob& job) {
  const int64_t entry = thread_number();
  if (entry >= job.entries) return;
  const float keep = job.noise.keep(entry % job.noise.features), scale = scale_of(keep);
  const float u = uniform_at(*job.noise.key, entry);
  const bool flip = job.evidence.flips && job.evidence.flips[entry / job.channels] == entry;
  job.table[entry] = mask(flip ? flipped(u, keep) : u, keep, scale);
  job.table[job.entries + entry] = mask(1.0f - u, keep, scale);
}

// The logit's gradient is linear in g and the gap. The table gets the mask and the factor on g,
// and the sums get the gap's term.
LBD_DEVICE void draw_factors(const EntryJob& job) {
  const int64_t entry = thread_number(), example = entry / job.channels;
  if (entry >= job.entries) return;
  const Evidence& evidence = job.evidence;
  const float keep = job.noise.keep(entry % job.noise.features);
  const float u = uniform_at(*job.noise.key, entry), m = mask(u, keep, scale_of(keep));
  const auto gradient = [&](float g, float gap) {
    const float term = logit_gradient(Estimator(evidence.estimator), u, keep, m, g, gap);
    if (!evidence.flips || evidence.flips[example] != entry) return term;
    return term + flip_correction(u, keep, g, gap, evidence.weight[example]);
  };
  job.table[entry] = m;
  job.table[job.entries + entry] = gradient(1.0f, 0.0f);
  if (job.logit_sums)
    job.logit_sums[entry] = gradient(0.0f, evidence.gap ? evidence.gap[example] : 0.0f);
}

struct Slabs {
  int64_t entries, channels, area;
  int64_t slabs, steps;
  int64_t team_bits;  // 2^this many threads share a slab, unless the channels are innermost.
};

template <class Io>
struct ChannelJob {
  Slabs shape;
  Io io;
  const float* table;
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
      const int64_t example = row / shape.slabs, channel = (thread - row * columns) * kCount;
      slab = row - example * shape.slabs;
      entry = example * shape.channels + channel;
      position = (example * shape.area + slab) * shape.channels + channel;
      stride = shape.slabs * shape.channels;
      end = least(position + shape.steps * stride, (example + 1) * shape.area * shape.channels);
    } else {
      const uint64_t team = thread >> shape.team_bits;
      entry = shape.slabs == 1 ? team : team / shape.slabs;
      const uint32_t step = kCount << shape.team_bits, span = uint32_t(shape.steps) * step;
      const uint32_t own = uint32_t(team) - uint32_t(entry) * uint32_t(shape.slabs);
      const int64_t first = entry * shape.area, offset = uint64_t{own} * span;
      slab = own, stride = step;
      position = first + offset + member() * kCount;
      end = first + least(offset + span, shape.area);
    }
    real = entry < shape.entries;
    if (!real) entry = end = 0;
  }

  LBD_DEVICE int member() const { return threadIdx.x & ((1 << shape.team_bits) - 1); }

  // Each lane's value, from a row that has lane 0's at `first`.
  LBD_DEVICE Lanes<> gather(const float* first) const {
    Lanes<> lanes;
    LBD_EACH_LANE(lane, kGroup) lanes[lane] = first[kAcross ? lane : 0];
    return lanes;
  }

  LBD_DEVICE Lanes<> biases(const float* bias) const {
    if (bias) return gather(bias + uint64_t(entry) % shape.channels);
    Lanes<> nothing;
    LBD_EACH_LANE(lane, kGroup) nothing[lane] = -0.0f;
    return nothing;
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

  // To sums[slab, entry]. Every thread must make the call.
  LBD_DEVICE void store_sums(float* sums, const Lanes<>& lanes) const {
    float* to = sums + slab * shape.entries + entry;
    if (kAcross) {
      LBD_EACH_LANE(lane, kGroup) if (real) to[lane] = lanes[lane];
    } else {
      const float total = team_sum(lane_sum(lanes), 1 << shape.team_bits);
      if (real && member() == 0) *to = total;
    }
  }

  const Slabs& shape;
  int64_t entry, slab, position, stride, end;
  bool real;
};

template <int kCount, bool kLast, class X, class Y, Form kForm>
LBD_DEVICE void channel_forward(const ChannelJob<Forward>& job) {
  const Share<kCount, kLast> share(job.shape);
  const float* row = job.table + share.entry;
  const auto m = share.gather(row), other = share.gather(row + job.shape.entries);
  const auto bias = share.biases(kForm != kPlain ? job.io.bias : nullptr);
  share.run([&](auto access) {
    store_masked<Y, kForm>(job.io, access, access.template load<X>(job.io.x), bias,
                           [&](bool antithetic) { return antithetic ? other : m; });
  });
}

// The sums are [slabs, entries].
template <int kCount, bool kLast, class X, class Y, Form kForm>
LBD_DEVICE void channel_backward(const ChannelJob<Backward>& job) {
  const Backward& io = job.io;
  const Share<kCount, kLast> share(job.shape);
  const float* row = job.table + share.entry;
  const auto m = share.gather(row), bias = share.biases(kForm != kPlain ? io.bias : nullptr);
  Lanes<> sums{}, bias_sums{};
  share.run([&](auto access) {
    const auto upstream = access.template load<Y>(io.grad_y), x = access.template load<X>(io.x);
    const auto g = store_input_gradient<X, kForm>(io, access, upstream, x, bias, m, bias_sums);
    LBD_EACH_LANE(lane, kGroup) sums[lane] += g[lane];
  });
  if (kForm != kPlain && io.bias_sums) share.store_sums(io.bias_sums, bias_sums);
  if (!io.logit_sums) return;
  const auto factors = share.gather(row + job.shape.entries);
  LBD_EACH_LANE(lane, kGroup) sums[lane] *= factors[lane];
  share.store_sums(io.logit_sums, sums);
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
LBD_KERNEL(entry_masks, EntryJob, draw_masks)
LBD_KERNEL(entry_factors, EntryJob, draw_factors)

}  // namespace lbd::gpu
