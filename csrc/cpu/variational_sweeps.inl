// Local reparameterisation and the KL, as plain loops for the compiler to vectorise.
//
// Each formula is a long chain of dependent instructions. Cut into several short loops over a
// chunk, it lets the processor overlap many more iterations.

// Writes the normals of elements [position, position + n), and one more if n is odd.
inline void draw_normals(uint64_t key, int64_t position, int n, float* __restrict eps) {
  alignas(64) uint16_t bits[kChunk];
  draw(key, position, n, bits);
  for (int i = 0; i < (n + 1) / 2; ++i) {
    const float u = uniform(float(bits[2 * i])), v = uniform(float(bits[2 * i + 1]));
    const NormalPair pair = normal_pair(u, v);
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

struct KlChunk {
  const float* weight;
  const float* log_sigma2;
  float* terms;
  float* grad_weight;
  float* grad_log_sigma2;
  int n;
};

inline void long_kl(const KlChunk chunk, const KlConstants k) {
  const auto [weight, log_sigma2, terms, grad_weight, grad_log_sigma2, n] = chunk;
  alignas(64) float t[kChunk], exp_t[kChunk], exp_a[kChunk];
  for (int i = 0; i < n; ++i) t[i] = minus_log_alpha(weight[i], log_sigma2[i]);
  for (int i = 0; i < n; ++i) exp_t[i] = exp_minus(fabsf(t[i]));
  for (int i = 0; i < n; ++i) exp_a[i] = exp_minus(fabsf(k.k3 * t[i] - k.k2));
  for (int i = 0; i < n; ++i) {
    const KlTerm term = kl_term(t[i], k.k3 * t[i] - k.k2, exp_t[i], exp_a[i], k);
    terms[i] = term.kl;
    grad_weight[i] = kl_weight_gradient(weight[i], term.slope);
    grad_log_sigma2[i] = -term.slope;
  }
}

// Writes nothing, and returns false, if a weight of the chunk is outside this way's range.
inline bool short_kl(const KlChunk chunk, const KlConstants k) {
  const auto [weight, log_sigma2, terms, grad_weight, grad_log_sigma2, n] = chunk;
  alignas(64) float q[kChunk], pull[kChunk], r[kChunk];
  int inside = 1;
  for (int i = 0; i < n; ++i) {
    const float precision = exp_near(-0.5f * log_sigma2[i]), ratio = weight[i] * precision;
    q[i] = fabsf(ratio);
    pull[i] = ratio * precision;
    inside &= int(has_short_way(q[i], log_sigma2[i]));
  }
  if (!inside) return false;
  const float c = exp_near(-k.k2);
  for (int i = 0; i < n; ++i) {
    const ShortKlTerm term = short_kl_term(q[i], k.k1, c);
    r[i] = term.r;
    terms[i] = term.sigmoid + 0.5f * term.log_rest;
    grad_weight[i] = pull[i] * term.curvature;
    grad_log_sigma2[i] = -term.slope;
  }
  for (int i = 0; i < n; ++i) terms[i] += 0.5f * log_normal(1.0f + r[i]);
  return true;
}

inline double kl_sweep(const Kl& job, int64_t begin, int64_t end) {
  Stream weight(job.weight, job.dtype);
  Stream grad_weight(job.grad_weight, Dtype::kFloat32);
  Stream grad_log_sigma2(job.grad_log_sigma2, Dtype::kFloat32);
  alignas(64) float terms[kChunk + kOvershoot] = {};
  double total = 0.0;
  for (int64_t position = begin; position < end; position += kChunk) {
    const int n = chunk_length(position, end);
    const KlChunk chunk{weight.read(position, n),
                        job.log_sigma2 + position,
                        terms,
                        grad_weight.destination(position),
                        grad_log_sigma2.destination(position),
                        n};
    if (job.constants.k3 != 1.5f || !short_kl(chunk, job.constants)) long_kl(chunk, job.constants);
    total += sum(terms, n);
  }
  return total;
}
