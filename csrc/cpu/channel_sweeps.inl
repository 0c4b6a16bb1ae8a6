// A mask entry per example and channel, at noise position example * channels + channel in every
// memory format. A block is swept one example at a time.
//
// An example may span several blocks. Its logit gradient is linear in sum(grad_y * x), so each
// block adds its share, and only the block that holds the example's start adds the gap's term.

// The uniforms and masks of one example's channels.
class ChannelMasks {
 public:
  ChannelMasks(const Layout& layout, const Noise& noise)
      : layout_(layout), noise_(noise), bits_(layout.channels + 2 * kBatch), m_(layout.channels) {}

  const float* draw_example(int64_t example, bool antithetic) {
    const int64_t first = example * layout_.channels;
    skipped_ = first % kBatch;
    first_feature_ = first % layout_.features;
    draw(noise_.key, first - skipped_, skipped_ + layout_.channels, bits_.data());
    for (int64_t c = 0; c < layout_.channels; ++c) {
      m_[c] = antithetic ? antithetic_mask(u(c), keep(c)) : mask(u(c), keep(c));
    }
    return m_.data();
  }

  void flip(int64_t channel) { m_[channel] = flipped_mask(u(channel), keep(channel)); }

  float u(int64_t channel) const { return uniform(float(bits_[skipped_ + channel])); }
  float keep(int64_t channel) const { return noise_.keep[feature(channel)]; }
  int64_t feature(int64_t channel) const {
    return layout_.features == 1 ? 0 : first_feature_ + channel;
  }

 private:
  const Layout& layout_;
  const Noise& noise_;
  std::vector<uint16_t> bits_;
  std::vector<float> m_;
  int64_t skipped_ = 0, first_feature_ = 0;
};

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
  ChannelMasks masks(layout, job.noise), antithetic_masks(layout, job.noise);

  for (int64_t example = begin / layout.example_stride; begin < end; ++example) {
    const int64_t stop = std::min(end, (example + 1) * layout.example_stride);
    Spread m(job.y ? masks.draw_example(example, false) : nullptr, layout.channels, layout.inner);
    Spread antithetic_m(job.antithetic ? antithetic_masks.draw_example(example, true) : nullptr,
                        layout.channels, layout.inner);
    const int64_t flipped = flipped_channel(job.flips, layout, example);
    if (flipped >= 0) masks.flip(flipped);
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

inline void channel_backward(const Backward& job, int64_t begin, int64_t end,
                             const Partials& partials) {
  const Layout& layout = job.layout;
  const SecondPass& second = job.second;
  const Partial& partial = partials.logits;
  Stream grad_y(job.grad_y, job.output_dtype);
  BackwardFusion fusion(job, begin, partials.biases);
  ChannelMasks masks(layout, job.noise);
  std::vector<float> g(layout.channels + kChunk);
  std::fill_n(partial.sums, partial.width, 0.0f);

  for (int64_t example = begin / layout.example_stride; begin < end; ++example) {
    const int64_t stop = std::min(end, (example + 1) * layout.example_stride);
    const float* m = masks.draw_example(example, false);
    Spread spread_m(m, layout.channels, layout.inner);
    Tally tally(layout.channels, layout.inner, begin, g.data(), layout.channels);
    for (int64_t p = begin; p < stop; p += kChunk) {
      const int n = chunk_length(p, stop);
      multiply_and_tally(n, spread_m.at(p, n), grad_y.read(p, n), fusion.read(p, n),
                         fusion.grad_x.destination(p), tally.terms());
      fusion.write(p, n);
      tally.done(n);
    }

    tally.finish();
    const bool holds_start = begin % layout.example_stride == 0;
    const float gap = second.gap && holds_start ? second.gap[example] : 0.0f;
    const int64_t flipped = flipped_channel(second.flips, layout, example);
    int64_t c = begin / layout.inner % layout.channels;
    for (int64_t j = 0; j < layout.channels; ++j) {
      const float u = masks.u(c), keep = masks.keep(c);
      float term = logit_gradient(second.estimator, u, keep, m[c], g[j], gap);
      if (c == flipped) term += flip_correction(u, keep, g[j], gap, second.weight[example]);
      partial.sums[masks.feature(c) - partial.first] += term;
      if (++c == layout.channels) c = 0;
    }
    begin = stop;
  }
  fusion.finish();
}
