// Dropout, add and norm. lbd_kernels/reference/add_norm.py is their specification.
//
// Memory is swept once in each direction, and the several loops over a row find it in L1. Forward
// leaves only the sum behind: backward draws the mask again, and works out the row's statistics.

// What is left of a row after its whole vectors goes four at a time, and then singly.
#ifdef __GNUC__
typedef float Few __attribute__((vector_size(16)));

LBD_INLINE Few few_draws(const uint16_t* bits) {
  typedef uint16_t Draws __attribute__((vector_size(8)));
  typedef int32_t Integers __attribute__((vector_size(16)));
  Draws draws;
  std::memcpy(&draws, bits, sizeof draws);
  return __builtin_convertvector(__builtin_convertvector(draws, Integers), Few);
}

LBD_INLINE float sum_of_few(Few terms) { return (terms[0] + terms[2]) + (terms[1] + terms[3]); }
#else
using Few = float;

LBD_INLINE float few_draws(const uint16_t* bits) { return *bits; }
LBD_INLINE float sum_of_few(float term) { return term; }
#endif
constexpr int kFew = sizeof(Few) / sizeof(float);

// The next row of a tensor. Each loop over a row prefetches one, which keeps memory evenly busy.
struct Ahead {
  LBD_INLINE void operator()(int i) const {
    LBD_PREFETCH(reinterpret_cast<const void*>(address + (uintptr_t(i) << shift)));
  }
  uintptr_t address;
  int shift;  // log2 of an element's bytes
};

// Calls op.at(i) along a row, and returns the sum. Four running sums hide an addition's latency.
template <class Op>
LBD_INLINE float over_row(int n, const Op op, const Ahead ahead) {
  Floats sums[4] = {};
  int i = 0;
  for (; i + 4 * kWidth <= n; i += 4 * kWidth) {
    LBD_UNROLL
    for (int j = 0; j < 4; ++j) {
      if (j * kWidth % 16 == 0) ahead(i + j * kWidth);
      sums[j] += op.template at<Floats>(i + j * kWidth);
    }
  }
  for (; i + kWidth <= n; i += kWidth) sums[0] += op.template at<Floats>(i);
  const Floats whole = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  Few parts[kWidth / kFew];
  std::memcpy(parts, &whole, sizeof whole);
  for (int j = 1; j < kWidth / kFew; ++j) parts[0] += parts[j];
  Few few = parts[0];
  for (; i + kFew <= n; i += kFew) few += op.template at<Few>(i);
  float total = sum_of_few(few);
  for (int rest = 1; rest < kFew && i < n; ++rest, ++i) total += op.template at<float>(i);
  return total;
}

// A row of the sum, which at() normalises.
struct Normed {
  template <class T>
  LBD_INLINE T at(int i) const {
    return (load<T>(sum + i) - mean) * scale;
  }
  const float* sum;
  float mean, scale;
};

struct Squared {
  template <class T>
  LBD_INLINE T at(int i) const {
    const T value = row.at<T>(i);
    return value * value;
  }
  Normed row;
};

LBD_INLINE Normed normed(const AddNorm& job, const float* sum, Ahead first, Ahead second) {
  const int n = int(job.width);
  const float mean = job.centred ? over_row(n, Normed{sum, 0.0f, 1.0f}, first) / n : 0.0f;
  const float variance = over_row(n, Squared{{sum, mean, 1.0f}}, second) * (1.0f / n);
  return {sum, mean, 1.0f / std::sqrt(variance + job.eps)};
}

struct RowMask {
  template <class T>
  LBD_INLINE T at(int i) const {
    if constexpr (sizeof(T) == sizeof(float)) {
      return mask(uniform(float(bits[i])), keep, scale);
    } else if constexpr (sizeof(T) < sizeof(Floats)) {
      return mask(uniform(few_draws(bits + i)), keep - T{}, scale - T{});
    } else {
      return mask(uniform(load_draws(bits + i)), splat(keep), splat(scale));
    }
  }
  const uint16_t* bits;
  float keep, scale;
};

struct AddMasked {
  template <class T>
  LBD_INLINE T at(int i) const {
    store(sum + i, (load<T>(x + i) + load<T>(bias + i)) * m.at<T>(i) + load<T>(residual + i));
    return T{};
  }
  RowMask m;
  const float *x, *bias, *residual;
  float* sum;
};

struct Affine {
  template <class T>
  LBD_INLINE T at(int i) const {
    store(y + i, row.at<T>(i) * load<T>(weight + i) + load<T>(shift + i));
    return T{};
  }
  Normed row;
  const float *weight, *shift;
  float* y;
};

// The gradient of the normalised row.
struct Weighted {
  template <class T>
  LBD_INLINE T at(int i) const {
    return load<T>(grad_y + i) * load<T>(weight + i);
  }
  const float *grad_y, *weight;
};

// Adds to the gradients of the weight and the shift. Its sum is the gradient along the row itself.
struct ThroughAffine {
  template <class T>
  LBD_INLINE T at(int i) const {
    const T upstream = load<T>(g.grad_y + i), value = row.at<T>(i), along = g.at<T>(i) * value;
    store(grad_weight + i, load<T>(grad_weight + i) + upstream * value);
    store(grad_shift + i, load<T>(grad_shift + i) + upstream);
    return along;
  }
  Normed row;
  Weighted g;
  float *grad_weight, *grad_shift;
};

// Its sum is the row's share of the logit's gradient.
template <bool kBias, bool kLogit>
struct ThroughNormAndMask {
  template <class T>
  LBD_INLINE T at(int i) const {
    const T grad = (g.at<T>(i) - mean - row.at<T>(i) * along) * row.scale;
    const T entry = m.at<T>(i);
    const T input = kLogit ? load<T>(x + i) + load<T>(bias + i) : T{};
    store(grad_sum + i, grad);
    store(grad_x + i, grad * entry);
    if constexpr (kBias) store(grad_bias + i, load<T>(grad_bias + i) + grad * entry);
    if constexpr (!kLogit) return T{};
    return logit_gradient(Estimator::kOnePass, T{}, T{}, entry, grad * input, T{});
  }
  Normed row;
  Weighted g;
  RowMask m;
  float mean, along;
  const float *x, *bias;
  float *grad_sum, *grad_x, *grad_bias;
};

// As Stream, for whole rows. A null tensor reads as zeros.
class RowStream {
 public:
  RowStream(const void* data, Dtype dtype, int64_t width)
      : data_(static_cast<char*>(const_cast<void*>(data))),
        dtype_(dtype),
        width_(int(width)),
        bytes_(width * (dtype == Dtype::kFloat32 ? 4 : 2)),
        buffer_(data && dtype == Dtype::kFloat32 ? 0 : (width + 15) / 16) {}

  float* destination(int64_t row) {
    return buffer_.empty() ? at<float>(row) : reinterpret_cast<float*>(buffer_.data());
  }
  const float* read(int64_t row) {
    if (narrow()) widen_run(dtype_, at<uint16_t>(row), destination(row), width_);
    return destination(row);
  }
  void write(int64_t row) {
    if (narrow()) narrow_run(dtype_, destination(row), at<uint16_t>(row), width_);
  }
  Ahead ahead(int64_t row) const {
    return {data_ ? uintptr_t(data_) + row * bytes_ : uintptr_t(buffer_.data()), narrow() ? 1 : 2};
  }

 private:
  bool narrow() const { return data_ && dtype_ != Dtype::kFloat32; }
  template <class T>
  T* at(int64_t row) const {
    return reinterpret_cast<T*>(data_ + row * bytes_);
  }

  char* data_;
  Dtype dtype_;
  int width_;
  int64_t bytes_;
  std::vector<CacheLine> buffer_;
};

// The masks of rows of x, which are asked for in order. Short rows share a draw.
class RowNoise {
 public:
  explicit RowNoise(const AddNorm& job) : job_(job), bits_(job.width + kChunk + 2 * kBatch) {}

  LBD_INLINE RowMask at(int64_t row, Ahead ahead) {
    const int64_t start = row * job_.width;
    if (start + job_.width > end_) {
      first_ = start / kBatch * kBatch;
      const int64_t wanted = std::max<int64_t>(start + job_.width - first_, kChunk / 2);
      end_ = first_ + (wanted + kBatch - 1) / kBatch * kBatch;
      draw<1>(job_.key, first_, wanted, bits_.data(), {ahead.address});
    }
    return {bits_.data() + (start - first_), job_.keep, 1.0f / job_.keep};
  }

 private:
  const AddNorm& job_;
  std::vector<uint16_t> bits_;
  int64_t first_ = 0, end_ = 0;
};

inline void add_norm_forward(const AddNorm& job, const float* vectors, const RowBlocks& blocks) {
  const int n = int(job.width);
  RowStream x(job.x, job.dtype, n), residual(job.residual, job.sum_dtype, n);
  RowStream sum(job.sum, job.sum_dtype, n), y(job.y, job.output_dtype, n);
  RowNoise noise(job);
  const Ahead idle{uintptr_t(vectors), 2};  // In the cache already.
  const int64_t end = std::min(job.rows, blocks.last * blocks.rows);
  for (int64_t own = blocks.first * blocks.rows; own < end; ++own) {
    const int64_t row = job.partner(own), next = job.partner(own + 1);
    const RowMask m = noise.at(own, x.ahead(own + 1));
    const AddMasked add{m, x.read(own), vectors, residual.read(row), sum.destination(row)};
    over_row(n, add, residual.ahead(next));
    sum.write(row);
    // Read back, so that the norm sees the rounded sum, as backward will.
    const Normed values = normed(job, sum.read(row), idle, sum.ahead(next));
    over_row(n, Affine{values, vectors + n, vectors + 2 * n, y.destination(row)}, y.ahead(next));
    y.write(row);
  }
}

template <bool kBias, bool kLogit>
void add_norm_gradients(const AddNorm& job, const float* vectors, const RowBlocks& blocks,
                        float* shares, double* logit_shares) {
  const int n = int(job.width);
  RowStream x(job.x, job.dtype, n), sum(job.sum, job.sum_dtype, n);
  RowStream grad_y(job.y, job.output_dtype, n);
  RowStream grad_x(job.grad_x, job.dtype, n), grad_sum(job.residual, job.sum_dtype, n);
  RowNoise noise(job);
  const Ahead idle{uintptr_t(vectors), 2};  // In the cache already.
  const float each = 1.0f / n;
  // Shares of neighbouring blocks may lie on one cache line, so they are summed elsewhere.
  std::vector<CacheLine> lines((kNormVectors * n + 15) / 16);
  float* sums = reinterpret_cast<float*>(lines.data());
  for (int64_t block = blocks.first; block < blocks.last; ++block) {
    std::fill_n(sums, kNormVectors * n, 0.0f);
    double logit_share = 0.0;
    const int64_t end = std::min(job.rows, (block + 1) * blocks.rows);
    for (int64_t own = block * blocks.rows; own < end; ++own) {
      const int64_t row = job.partner(own), next = job.partner(own + 1);
      const RowMask m = noise.at(own, sum.ahead(next));
      const Normed values = normed(job, sum.read(row), x.ahead(own + 1), grad_y.ahead(next));
      const Weighted g{grad_y.read(row), vectors + n};
      const ThroughAffine affine{values, g, sums + n, sums + 2 * n};
      const float along = over_row(n, affine, grad_sum.ahead(next)) * each;
      const float mean = job.centred ? over_row(n, g, idle) * each : 0.0f;
      const ThroughNormAndMask<kBias, kLogit> rest{
          values, g, m, mean, along, x.read(own), vectors, grad_sum.destination(row),
          grad_x.destination(own), sums};
      logit_share += over_row(n, rest, grad_x.ahead(own + 1));
      grad_sum.write(row);
      grad_x.write(own);
    }
    std::copy_n(sums, kNormVectors * n, shares + block * kNormVectors * n);
    logit_shares[block] = logit_share;
  }
}

inline void add_norm_backward(const AddNorm& job, const float* vectors, const RowBlocks& blocks,
                              float* shares, double* logit_shares) {
  const auto with_bias = job.x ? add_norm_gradients<true, true> : add_norm_gradients<true, false>;
  const auto without = job.x ? add_norm_gradients<false, true> : add_norm_gradients<false, false>;
  (job.sums_bias ? with_bias : without)(job, vectors, blocks, shares, logit_shares);
}
