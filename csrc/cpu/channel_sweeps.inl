// A mask entry per example and channel, at noise position example * channels + channel in every
// memory format. A block is swept one example at a time.
//
// An example may span several blocks. Its logit gradient is linear in sum(grad_y * x), so each
// block adds its share, and only the block that holds the example's start adds the gap's term.

// The uniforms and masks of one example's channels.
class ChannelMasks {
 public:
  ChannelMasks(const Layout& layout, const Noise& noise)
      : layout_(layout),
        noise_(noise),
        bits_(layout.channels + 2 * kBatch),
        floats_(3 * layout.channels, *noise.keep),
        u(floats_.data()),
        m(u + layout.channels),
        keep(m + layout.channels) {}

  float* draw_example(int64_t example, bool antithetic) {
    const int64_t channels = layout_.channels, first = example * channels, skipped = first % kBatch;
    if (layout_.features > 1) keep = noise_.keep + first % layout_.features;
    draw(noise_.key, first - skipped, skipped + channels, bits_.data());
    const uint16_t* bits = bits_.data() + skipped;
    for (int64_t c = 0; c < channels; ++c) u[c] = uniform(float(bits[c]));
    for (int64_t c = 0; c < channels; ++c) m[c] = mask(antithetic ? 1.0f - u[c] : u[c], keep[c]);
    return m;
  }

 private:
  const Layout& layout_;
  const Noise& noise_;
  std::vector<uint16_t> bits_;
  std::vector<float> floats_;

 public:
  float *const u, *const m;
  const float* keep;
};

// y = x * m over a run of a vector or more, with one m or one for each element. With kSums, the
// products of x and `other` are added to `sums`: to its first float, or to one for each element.
template <bool kEach, bool kSums>
LBD_INLINE void mask_run(int64_t n, const float* m, const float* x, float* y, const float* other,
                         float* sums) {
  constexpr int kAhead = 512;  // The processor's own prefetcher stops at each page's end.
  static constexpr float kWindow[32] = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
                                        1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
  const Floats shared = splat(*m);
  Floats total{};
  const auto step = [&](int64_t i, const float* fresh) {
    const Floats in = load<Floats>(x + i);
    LBD_PREFETCH(x + i + kAhead);
    LBD_PREFETCH(y + i + kAhead);
    store(y + i, in * (kEach ? load<Floats>(m + i) : shared));
    if constexpr (kSums) {
      LBD_PREFETCH(other + i + kAhead);
      Floats terms = in * load<Floats>(other + i);
      if (fresh) terms = load<Floats>(fresh) == 0.0f ? Floats{} : terms;
      if (kEach) store(sums + i, load<Floats>(sums + i) + terms);
      total += terms;
    }
  };
  int64_t i = 0;
  for (; i + kWidth <= n; i += kWidth) step(i, nullptr);
  // The last vector overlaps the one before, and only its fresh lanes count.
  if (i < n) step(n - kWidth, kWindow + 16 - kWidth + (n - i));
  if constexpr (kSums && !kEach) *sums += sum_of_lanes(total);
}

// Whether a sweep can go straight through memory, a run at a time, with no buffer between.
template <class Job>
bool goes_by_runs(const Job& job) {
  const Fused& fused = job.fused;
  return job.dtype == Dtype::kFloat32 && job.layout.run() >= kWidth && !fused.bias &&
         !fused.residual && fused.activation == Activation::kNone;
}

// Masks [begin, stop) of one example, which starts and stops between runs. The sums are by channel.
template <bool kSums>
void mask_runs(const Layout& layout, int64_t begin, int64_t stop, const float* m, const void* from,
               void* to, const void* other_data = nullptr, float* sums = nullptr) {
  const float *x = static_cast<const float*>(from), *other = static_cast<const float*>(other_data);
  float* y = static_cast<float*>(to);
  const int64_t n = layout.run();
  int64_t c = begin / layout.inner % layout.channels;
  for (int64_t p = begin; p < stop; p += n, ++c) {
    if (layout.inner == 1) {
      mask_run<true, kSums>(n, m, x + p, y + p, kSums ? other + p : nullptr, sums);
    } else {
      mask_run<false, kSums>(n, m + c, x + p, y + p, kSums ? other + p : nullptr,
                             kSums ? sums + c : nullptr);
    }
  }
}

inline void multiply(int n, const float* __restrict m, const float* __restrict x,
                     float* __restrict y) {
  for (int i = 0; i < n; ++i) y[i] = x[i] * m[i];
}

inline void multiply_and_tally(int n, const float* __restrict m, const float* __restrict grad_y,
                               const float* __restrict x, float* __restrict grad_x,
                               float* __restrict terms) {
  for (int i = 0; i < n; ++i) {
    grad_x[i] = grad_y[i] * m[i];
    terms[i] += grad_y[i] * x[i];
  }
}

// The example's flipped channel, or -1.
inline int64_t flipped_channel(const int64_t* flips, const Layout& layout, int64_t example) {
  const int64_t channel = flips ? flips[example] - example * layout.channels : -1;
  return channel >= 0 && channel < layout.channels ? channel : -1;
}

inline void channel_forward(const Forward& job, int64_t begin, int64_t end) {
  const Layout& layout = job.layout;
  Stream y(job.y, job.output_dtype), antithetic(job.antithetic, job.output_dtype);
  ForwardFusion fusion(job);
  ChannelMasks masks(layout, job.noise), others(layout, job.noise);

  for (int64_t example = begin / layout.example_stride; begin < end; ++example) {
    const int64_t stop = std::min(end, (example + 1) * layout.example_stride);
    if (job.y) masks.draw_example(example, false);
    if (job.antithetic) others.draw_example(example, true);
    const int64_t flipped = flipped_channel(job.flips, layout, example);
    if (flipped >= 0) masks.m[flipped] = flipped_mask(masks.u[flipped], masks.keep[flipped]);
    if (goes_by_runs(job)) {
      if (job.y) mask_runs<false>(layout, begin, stop, masks.m, job.x, job.y);
      if (job.antithetic) mask_runs<false>(layout, begin, stop, others.m, job.x, job.antithetic);
      begin = stop;
      continue;
    }
    Spread m(masks.m, layout.channels, layout.inner);
    Spread antithetic_m(others.m, layout.channels, layout.inner);
    for (int64_t p = begin; p < stop; p += kChunk) {
      const int n = chunk_length(p, stop);
      const float* in = fusion.read(p, n);
      if (job.y) {
        multiply(n, m.at(p, n), in, y.destination(p));
        fusion.write(y, p, n);
      }
      if (job.antithetic) {
        multiply(n, antithetic_m.at(p, n), in, antithetic.destination(p));
        fusion.write(antithetic, p, n);
      }
    }
    begin = stop;
  }
}

// Turns each channel's g into its logit's gradient.
template <Estimator kEstimator>
void channel_terms(const ChannelMasks& masks, int64_t channels, float gap, float* __restrict g) {
  for (int64_t c = 0; c < channels; ++c) {
    g[c] = logit_gradient(kEstimator, masks.u[c], masks.keep[c], masks.m[c], g[c], gap);
  }
}

inline void channel_backward(const Backward& job, int64_t begin, int64_t end,
                             const Partials& partials) {
  const Layout& layout = job.layout;
  const SecondPass& second = job.second;
  const Partial& partial = partials.logits;
  const int64_t channels = layout.channels;
  Stream grad_y(job.grad_y, job.output_dtype);
  BackwardFusion fusion(job, begin, partials.biases);
  ChannelMasks masks(layout, job.noise);
  std::vector<float> sums(channels + kChunk);
  float* g = sums.data();
  std::fill_n(partial.sums, partial.width, 0.0f);
  const auto terms = second.estimator == Estimator::kArm      ? channel_terms<Estimator::kArm>
                     : second.estimator == Estimator::kDisarm ? channel_terms<Estimator::kDisarm>
                     : second.estimator == Estimator::kFlip   ? channel_terms<Estimator::kFlip>
                                                              : channel_terms<Estimator::kOnePass>;

  for (int64_t example = begin / layout.example_stride; begin < end; ++example) {
    const int64_t stop = std::min(end, (example + 1) * layout.example_stride);
    masks.draw_example(example, false);
    if (goes_by_runs(job) && job.grad_x) {
      std::fill_n(g, channels, 0.0f);
      mask_runs<true>(layout, begin, stop, masks.m, job.grad_y, job.grad_x, job.x, g);
    } else {
      Spread m(masks.m, channels, layout.inner);
      Tally tally(channels, layout.inner, begin, g, channels);
      for (int64_t p = begin; p < stop; p += kChunk) {
        const int n = chunk_length(p, stop);
        multiply_and_tally(n, m.at(p, n), grad_y.read(p, n), fusion.read(p, n),
                           fusion.grad_x.destination(p), tally.terms());
        fusion.write(p, n);
        tally.done(n);
      }
      tally.finish();
      std::rotate(g, g + channels - begin / layout.inner % channels, g + channels);
    }

    const bool holds_start = begin % layout.example_stride == 0;
    const float gap = second.gap && holds_start ? second.gap[example] : 0.0f;
    const int64_t c = flipped_channel(second.flips, layout, example);
    const float correction =
        c < 0 ? 0.0f
              : flip_correction(masks.u[c], masks.keep[c], g[c], gap, second.weight[example]);
    terms(masks, channels, gap, g);
    if (c >= 0) g[c] += correction;
    if (layout.features == 1) {
      partial.sums[0] += sum(g, int(channels));
    } else {
      add_to(int(channels), g, partial.sums + example * channels % layout.features - partial.first);
    }
    begin = stop;
  }
  fusion.finish();
}
