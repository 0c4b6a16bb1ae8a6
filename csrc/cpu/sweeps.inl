// The sweeps, compiled once for each instruction set. The including file supplies kBatch,
// draw_batch, widen_float16 and narrow_float16; the compiler vectorises the rest.

// Each of these uses the ones before it.
#include "streams.inl"
#include "runs.inl"
#include "axes.inl"
#include "element_sweeps.inl"
#include "channel_sweeps.inl"

inline void forward(const Forward& job, int64_t begin, int64_t end) {
  (job.layout.channels ? channel_forward : element_forward)(job, begin, end);
}

inline void backward(const Backward& job, int64_t begin, int64_t end, const Partial& partial) {
  (job.layout.channels ? channel_backward : element_backward)(job, begin, end, partial);
}
