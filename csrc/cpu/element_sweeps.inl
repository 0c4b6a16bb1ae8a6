// A mask entry per element.
//
//   forward    y = x * m, antithetic = x * m', or both from one read of x
//   backward   grad_x = grad_y * m and the logit gradient, from one read of grad_y and x
//
// Both draw u from (key, position) into L1, so forward leaves nothing behind for backward.

// The keep probabilities of a chunk. One shared rate stays in a register, and so does its scale.
template <bool kShared>
struct Rates {
  explicit Rates(const float* keep) : table(keep), shared(*keep) {}
  template <class T>
  LBD_INLINE T at(ptrdiff_t i) const {
    return kShared ? shared - T{} : load<T>(table + i);
  }
  const float* table;
  float shared;
};

template <bool kShared, bool kOrdinary, bool kAntithetic>
struct ApplyMasks {
  template <class T>
  LBD_INLINE void operator()(ptrdiff_t i, T u) const {
    const T in = load<T>(x + i), k = keep.template at<T>(i);
    if constexpr (kOrdinary) store(y + i, in * mask(u, k));
    if constexpr (kAntithetic) store(antithetic + i, in * antithetic_mask(u, k));
  }
  Rates<kShared> keep;
  const float* x;
  float *y, *antithetic;
};

template <bool kShared, Estimator kEstimator>
struct ApplyGradients {
  template <class T>
  LBD_INLINE void operator()(ptrdiff_t i, T u) const {
    const T upstream = load<T>(grad_y + i), k = keep.template at<T>(i);
    const T m = mask(u, k), g = upstream * load<T>(x + i);
    const T term = logit_gradient(kEstimator, u, k, m, g, load<T>(gap + i));
    store(terms + i, load<T>(terms + i) + term);
    store(grad_x + i, upstream * m);
  }
  Rates<kShared> keep;
  const float *gap, *grad_y, *x;
  float *grad_x, *terms;
};

template <bool kShared, bool kOrdinary, bool kAntithetic>
void element_forward(const Forward& job, int64_t begin, int64_t end) {
  const Layout& layout = job.layout;
  Stream y(job.y, job.output_dtype), antithetic(job.antithetic, job.output_dtype);
  ForwardFusion fusion(job);
  Spread keep(job.noise.keep, layout.features, layout.inner);

  for (int64_t p = begin; p < end; p += kChunk) {
    const int n = chunk_length(p, end);
    const ApplyMasks<kShared, kOrdinary, kAntithetic> op{
        Rates<kShared>(keep.at(p, n)), fusion.read(p, n), y.destination(p),
        antithetic.destination(p)};
    if constexpr (kOrdinary && kAntithetic) {
      with_uniforms(job.noise.key, p, n, op, fusion.x, y, antithetic);
    } else {
      with_uniforms(job.noise.key, p, n, op, fusion.x, kOrdinary ? y : antithetic);
    }
    if constexpr (kOrdinary) fusion.write(y, p, n);
    if constexpr (kAntithetic) fusion.write(antithetic, p, n);
  }
}

template <bool kShared, Estimator kEstimator>
void element_backward(const Backward& job, int64_t begin, int64_t end, const Partials& partials) {
  constexpr float kNoGap = 0.0f;
  const bool gaps = job.second.gap && kEstimator != Estimator::kFlip;
  const Layout& layout = job.layout;
  Stream grad_y(job.grad_y, job.output_dtype);
  BackwardFusion fusion(job, begin, partials.biases);
  Spread keep(job.noise.keep, layout.features, layout.inner);
  Spread gap(gaps ? job.second.gap : &kNoGap, gaps ? layout.examples : 1, layout.example_stride);
  Tally tally(layout.features, layout.inner, begin, partials.logits.sums, partials.logits.width);

  for (int64_t p = begin; p < end; p += kChunk) {
    const int n = chunk_length(p, end);
    const ApplyGradients<kShared, kEstimator> op{
        Rates<kShared>(keep.at(p, n)),    gap.at(p, n), grad_y.read(p, n), fusion.read(p, n),
        fusion.grad_x.destination(p), tally.terms()};
    with_uniforms(job.noise.key, p, n, op, grad_y, fusion.x, fusion.grad_x);
    fusion.write(p, n);
    tally.done(n);
  }
  tally.finish();
  fusion.finish();
}
