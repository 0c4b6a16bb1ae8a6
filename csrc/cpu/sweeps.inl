// The sweeps, compiled once for each instruction set. The including file supplies kBatch,
// Floats, load_draws, draw_batch, widen_float16 and narrow_float16.

// Each of these uses the ones before it.
#include "streams.inl"
#include "noise.inl"
#include "runs.inl"
#include "axes.inl"
#include "fusion.inl"
#include "element_sweeps.inl"
#include "channel_sweeps.inl"
#include "add_norm_sweeps.inl"
#include "variational_sweeps.inl"
#include "matrices.inl"
#include "attention_tiles.inl"
#include "attention_sweeps.inl"

template <bool kShared>
auto element_sweep(const Forward& job) {
  return !job.antithetic ? element_forward<kShared, true, false>
         : !job.y        ? element_forward<kShared, false, true>
                         : element_forward<kShared, true, true>;
}

template <bool kShared>
auto element_sweep(const Backward& job) {
  const Estimator estimator = job.second.estimator;
  return estimator == Estimator::kArm      ? element_backward<kShared, Estimator::kArm>
         : estimator == Estimator::kDisarm ? element_backward<kShared, Estimator::kDisarm>
         : estimator == Estimator::kFlip   ? element_backward<kShared, Estimator::kFlip>
                                           : element_backward<kShared, Estimator::kOnePass>;
}

inline void forward(const Forward& job, int64_t begin, int64_t end) {
  const auto sweep = job.layout.channels        ? channel_forward
                     : job.layout.features == 1 ? element_sweep<true>(job)
                                                : element_sweep<false>(job);
  sweep(job, begin, end);
}

inline void backward(const Backward& job, int64_t begin, int64_t end, const Partials& partials) {
  const auto sweep = job.layout.channels        ? channel_backward
                     : job.layout.features == 1 ? element_sweep<true>(job)
                                                : element_sweep<false>(job);
  sweep(job, begin, end, partials);
}

constexpr Sweeps kSweeps{forward, backward, sample_sweep<false>, sample_sweep<true>, kl_sweep,
                         attention_forward, attention_backward, add_norm_forward,
                         add_norm_backward};
