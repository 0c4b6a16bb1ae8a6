// The sweeps, compiled once for each instruction set. The including file supplies kBatch,
// Floats, load_draws, draw_batch, widen_float16 and narrow_float16.

// Each of these uses the ones before it.
#include "streams.inl"
#include "noise.inl"
#include "runs.inl"
#include "axes.inl"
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

inline void backward(const Backward& job, int64_t begin, int64_t end, const Partial& partial) {
  const auto sweep = job.layout.channels ? channel_backward
                     : job.gap           ? element_backward<true>
                                         : element_backward<false>;
  sweep(job, begin, end, partial);
}

constexpr Sweeps kSweeps{forward, backward, sample_sweep<false>, sample_sweep<true>, kl_sweep};
