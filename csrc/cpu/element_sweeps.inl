// A mask entry per element.
//
//   forward    y = x * m, antithetic = x * m', or both from one read of x
//   backward   grad_x = grad_y * m and the logit gradient, from one read of grad_y and x
//
// Both draw u from (key, position) into L1, so forward leaves nothing behind for backward.

template <bool kAntithetic>
inline void apply_mask(int n, const uint16_t* __restrict bits, const float* __restrict keep,
                       const float* __restrict scale, const float* __restrict x,
                       float* __restrict y) {
  for (int i = 0; i < n; ++i) {
    const float u = uniform(bits[i]);
    y[i] = x[i] * (kAntithetic ? antithetic_mask(u, keep[i], scale[i]) : mask(u, keep[i], scale[i]));
  }
}

template <bool kArm>
inline void apply_gradients(int n, const uint16_t* __restrict bits, const float* __restrict keep,
                            const float* __restrict scale, const float* __restrict gap,
                            const float* __restrict grad_y, const float* __restrict x,
                            float* __restrict grad_x, float* __restrict terms) {
  for (int i = 0; i < n; ++i) {
    const float u = uniform(bits[i]);
    const float m = mask(u, keep[i], scale[i]);
    const float g = grad_y[i] * x[i];
    grad_x[i] = grad_y[i] * m;
    terms[i] += kArm ? arm_gradient(u, keep[i], m, g, gap[i]) : one_pass_gradient(m, g);
  }
}

inline int chunk_length(int64_t position, int64_t end) {
  return int(std::min<int64_t>(kChunk, end - position));
}

inline void element_forward(const Forward& job, int64_t begin, int64_t end) {
  const Layout& layout = job.layout;
  Stream x(job.x, job.dtype), y(job.y, job.dtype), antithetic(job.antithetic, job.dtype);
  Spread keep(job.noise.keep, layout.features, layout.inner);
  Spread scale(job.noise.scale, layout.features, layout.inner);
  alignas(64) uint16_t bits[kChunk];

  for (int64_t p = begin; p < end; p += kChunk) {
    const int n = chunk_length(p, end);
    draw(job.noise.key, p, n, bits, x, y, antithetic);
    const float *in = x.read(p, n), *keeps = keep.at(p, n), *scales = scale.at(p, n);
    if (job.y) {
      apply_mask<false>(n, bits, keeps, scales, in, y.destination(p));
      y.write(p, n);
    }
    if (job.antithetic) {
      apply_mask<true>(n, bits, keeps, scales, in, antithetic.destination(p));
      antithetic.write(p, n);
    }
  }
}

inline void element_backward(const Backward& job, int64_t begin, int64_t end,
                             const Partial& partial) {
  const Layout& layout = job.layout;
  Stream grad_y(job.grad_y, job.dtype), x(job.x, job.dtype), grad_x(job.grad_x, job.dtype);
  Spread keep(job.noise.keep, layout.features, layout.inner);
  Spread scale(job.noise.scale, layout.features, layout.inner);
  Spread gap(job.gap, layout.examples, layout.example_stride);
  Tally tally(layout.features, layout.inner, begin, partial.width);
  alignas(64) uint16_t bits[kChunk];
  const auto apply = job.gap ? apply_gradients<true> : apply_gradients<false>;

  for (int64_t p = begin; p < end; p += kChunk) {
    const int n = chunk_length(p, end);
    draw(job.noise.key, p, n, bits, grad_y, x, grad_x);
    apply(n, bits, keep.at(p, n), scale.at(p, n), job.gap ? gap.at(p, n) : nullptr,
          grad_y.read(p, n), x.read(p, n), grad_x.destination(p), tally.terms());
    grad_x.write(p, n);
    tally.done(n);
  }
  std::memcpy(partial.sums, tally.finish(), partial.width * sizeof(float));
}
