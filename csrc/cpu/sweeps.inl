// The sweeps, compiled once for each instruction set. The including file supplies kBatch,
// Floats, load_draws, draw_batch, widen_float16 and narrow_float16.

// Each of these uses the ones before it.
#include "streams.inl"
#include "noise.inl"
#include "runs.inl"
#include "axes.inl"
#include "neighbours.inl"
#include "element_sweeps.inl"
#include "channel_sweeps.inl"
#include "variational_sweeps.inl"

inline void forward(const Forward& job, int64_t begin, int64_t end) {
  const auto sweep = job.layout.channels ? channel_forward
                     : !job.antithetic   ? element_forward<true, false>
                     : !job.y            ? element_forward<false, true>
                                         : element_forward<true, true>;
  sweep(job, begin, end);
}

inline void backward(const Backward& job, int64_t begin, int64_t end, const Partials& partials) {
  constexpr decltype(&channel_backward) kElementSweeps[] = {
      element_backward<Estimator::kOnePass>, element_backward<Estimator::kArm>,
      element_backward<Estimator::kDisarm>, element_backward<Estimator::kFlip>};
  const auto sweep =
      job.layout.channels ? channel_backward : kElementSweeps[int(job.evidence.estimator)];
  sweep(job, begin, end, partials);
}

constexpr Sweeps kSweeps{forward, backward, sample_sweep<false>, sample_sweep<true>, kl_sweep};
