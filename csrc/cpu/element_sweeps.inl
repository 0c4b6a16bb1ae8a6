// A mask entry per element.
//
//   forward    y = x * m, antithetic = x * m', or both from one read of x
//   backward   grad_x = grad_y * m and the logit gradient, from one read of grad_y and x
//
// Both draw u from (key, position) into L1, so forward leaves nothing behind for backward.

template <bool kOrdinary, bool kAntithetic>
struct ApplyMasks {
  template <class T>
  LBD_INLINE void operator()(ptrdiff_t i, T u) const {
    const T in = load<T>(x + i), k = load<T>(keep + i);
    if constexpr (kOrdinary) store(y + i, in * mask(u, k));
    if constexpr (kAntithetic) store(antithetic + i, in * antithetic_mask(u, k));
  }
  const float *keep, *x;
  float *y, *antithetic;
};

template <bool kArm>
struct ApplyGradients {
  template <class T>
  LBD_INLINE void operator()(ptrdiff_t i, T u) const {
    const T upstream = load<T>(grad_y + i), k = load<T>(keep + i);
    const T m = mask(u, k), g = upstream * load<T>(x + i);
    const T term = kArm ? arm_gradient(u, k, m, g, load<T>(gap + i)) : one_pass_gradient(m, g);
    store(terms + i, load<T>(terms + i) + term);
    store(grad_x + i, upstream * m);
  }
  const float *keep, *gap, *grad_y, *x;
  float *grad_x, *terms;
};

template <bool kOrdinary, bool kAntithetic>
void element_forward(const Forward& job, int64_t begin, int64_t end) {
  const Layout& layout = job.layout;
  Stream x(job.x, job.dtype), y(job.y, job.dtype), antithetic(job.antithetic, job.dtype);
  Spread keep(job.noise.keep, layout.features, layout.inner);
  NoiseFeed noise(job.noise.key, begin, end);

  for (int64_t p = begin; p < end; p += kChunk) {
    const int n = chunk_length(p, end);
    const ApplyMasks<kOrdinary, kAntithetic> op{keep.at(p, n), x.read(p, n), y.destination(p),
                                                antithetic.destination(p)};
    if constexpr (kOrdinary && kAntithetic) {
      noise.run(p, op, x, y, antithetic);
    } else {
      noise.run(p, op, x, kOrdinary ? y : antithetic);
    }
    y.write(p, n);
    antithetic.write(p, n);
  }
}

template <bool kArm>
void element_backward(const Backward& job, int64_t begin, int64_t end, const Partial& partial) {
  const Layout& layout = job.layout;
  Stream grad_y(job.grad_y, job.dtype), x(job.x, job.dtype), grad_x(job.grad_x, job.dtype);
  Spread keep(job.noise.keep, layout.features, layout.inner);
  Spread gap(job.gap, layout.examples, layout.example_stride);
  Tally tally(layout.features, layout.inner, begin, partial.sums, partial.width);
  NoiseFeed noise(job.noise.key, begin, end);

  for (int64_t p = begin; p < end; p += kChunk) {
    const int n = chunk_length(p, end);
    const ApplyGradients<kArm> op{keep.at(p, n), kArm ? gap.at(p, n) : nullptr, grad_y.read(p, n),
                                  x.read(p, n), grad_x.destination(p), tally.terms()};
    noise.run(p, op, grad_y, x, grad_x);
    grad_x.write(p, n);
    tally.done(n);
  }
  tally.finish();
}
