// What is fused around a mask: a bias and an activation before it, and a residual after it.
//
// Each is a loop of its own over a chunk in L1. Memory is still swept once, and the masks' loops,
// which are large, are not compiled again for every combination.

template <Activation kActivation, bool kSlopes>
void activate_chunk(int n, const float* __restrict x, const float* __restrict bias,
                    float* __restrict values, float* __restrict slopes) {
  for (int i = 0; i < n; ++i) {
    const Activated result = activate(kActivation, x[i] + bias[i]);
    values[i] = result.value;
    if constexpr (kSlopes) slopes[i] = result.slope;
  }
}

// Reads x, and gives the mask's input.
template <bool kSlopes>
class Prologue {
 public:
  Prologue(const void* data, Dtype dtype, const Fused& fused)
      : x(data, dtype),
        activation_(fused.activation),
        idle_(!fused.bias && activation_ == Activation::kNone),
        bias_(fused.bias ? fused.bias : &kNoBias, fused.biases, fused.bias_stride) {}

  const float* read(int64_t position, int n) {
    const float* in = x.read(position, n);
    if (idle_) return in;
    const auto loop = activation_ == Activation::kGelu ? activate_chunk<Activation::kGelu, kSlopes>
                      : activation_ == Activation::kRelu
                          ? activate_chunk<Activation::kRelu, kSlopes>
                          : activate_chunk<Activation::kNone, false>;
    loop(n, in, bias_.at(position, n), values_, slopes_);
    return values_;
  }

  Stream x;

 protected:
  Activation activation_;
  alignas(64) float slopes_[kSlopes ? kChunk : 1];

 private:
  static constexpr float kNoBias = 0.0f;
  bool idle_;
  Spread bias_;
  alignas(64) float values_[kChunk];
};

inline void add_to(int n, const float* __restrict terms, float* __restrict sums) {
  for (int i = 0; i < n; ++i) sums[i] += terms[i];
}

class ForwardFusion : public Prologue<false> {
 public:
  explicit ForwardFusion(const Forward& job)
      : Prologue(job.x, job.dtype, job.fused),
        adds_(job.fused.residual),
        residual_(job.fused.residual, job.output_dtype) {}

  // Writes the masked chunk at the output's destination().
  void write(Stream& output, int64_t position, int n) {
    if (adds_) add_to(n, residual_.read(position, n), output.destination(position));
    output.write(position, n);
  }

 private:
  bool adds_;
  Stream residual_;
};

class BackwardFusion : public Prologue<true> {
 public:
  BackwardFusion(const Backward& job, int64_t begin, const Partial& biases)
      : Prologue(job.x, job.dtype, job.fused), grad_x(job.grad_x, job.dtype) {
    if (!biases.sums) return;
    tally_.emplace(job.fused.biases, job.fused.bias_stride, begin, biases.sums, biases.width);
  }

  // Takes the chunk at grad_x's destination() from the mask's input back to x, and writes it.
  void write(int64_t position, int n) {
    float* __restrict gradient = grad_x.destination(position);
    if (activation_ != Activation::kNone) {
      for (int i = 0; i < n; ++i) gradient[i] = chain(gradient[i], slopes_[i]);
    }
    if (tally_) {
      add_to(n, gradient, tally_->terms());
      tally_->done(n);
    }
    grad_x.write(position, n);
  }

  void finish() {
    if (tally_) tally_->finish();
  }

  Stream grad_x;

 private:
  std::optional<Tally> tally_;
};
