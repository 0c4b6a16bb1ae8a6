// Local reparameterisation and the KL, as plain loops for the compiler to vectorise.
//
// Each formula is a long chain of dependent instructions. Cut into several short loops over a
// chunk, it lets the processor overlap many more iterations.

// Writes the normals of elements [position, position + n), and one more if n is odd.
inline void draw_normals(uint64_t key, int64_t position, int n, float* __restrict eps) {
  alignas(64) uint16_t bits[kChunk];
  draw(key, position, n, bits);
  for (int i = 0; i < (n + 1) / 2; ++i) {
    const NormalPair pair = normal_pair(uniform(float(bits[2 * i])), uniform(float(bits[2 * i + 1])));
    eps[2 * i] = pair.even;
    eps[2 * i + 1] = pair.odd;
  }
}

template <bool kBackward>
void sample_sweep(const Sample& job, int64_t begin, int64_t end) {
  Stream input(job.input, job.dtype), variance(job.variance, job.variance_dtype);
  Stream output(job.output, kBackward ? job.variance_dtype : job.dtype);
  alignas(64) float eps[kChunk];
  for (int64_t position = begin; position < end; position += kChunk) {
    const int n = chunk_length(position, end);
    draw_normals(job.key, position, n, eps);
    const float* __restrict in = input.read(position, n);
    const float* __restrict v = variance.read(position, n);
    float* __restrict out = output.destination(position);
    for (int i = 0; i < n; ++i) {
      out[i] = kBackward ? variance_gradient(in[i], v[i], eps[i]) : sample(in[i], v[i], eps[i]);
    }
    output.write(position, n);
  }
}

inline double kl_sweep(const Kl& job, int64_t begin, int64_t end) {
  Stream weights(job.weight, job.dtype);
  Stream grad_weights(job.grad_weight, Dtype::kFloat32);
  Stream grad_log_sigma2s(job.grad_log_sigma2, Dtype::kFloat32);
  alignas(64) float t[kChunk], exp_t[kChunk], exp_a[kChunk], terms[kChunk + kOvershoot] = {};
  const KlConstants k = job.constants;
  double total = 0.0;
  for (int64_t position = begin; position < end; position += kChunk) {
    const int n = chunk_length(position, end);
    const float* __restrict weight = weights.read(position, n);
    const float* __restrict log_sigma2 = job.log_sigma2 + position;
    float* __restrict grad_weight = grad_weights.destination(position);
    float* __restrict grad_log_sigma2 = grad_log_sigma2s.destination(position);
    for (int i = 0; i < n; ++i) t[i] = minus_log_alpha(weight[i], log_sigma2[i]);
    for (int i = 0; i < n; ++i) exp_t[i] = exp_minus(fabsf(t[i]));
    for (int i = 0; i < n; ++i) exp_a[i] = exp_minus(fabsf(k.k3 * t[i] - k.k2));
    for (int i = 0; i < n; ++i) {
      const KlTerm term = kl_term(t[i], k.k3 * t[i] - k.k2, exp_t[i], exp_a[i], k);
      terms[i] = term.kl;
      grad_weight[i] = kl_weight_gradient(weight[i], term.slope);
      grad_log_sigma2[i] = -term.slope;
    }
    total += sum(terms, n);
  }
  return total;
}
