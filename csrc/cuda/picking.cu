// The entries that the flip estimator inverts. A thread takes one example.
#include "../common/picking.h"

#include "../common/activations.h"
#include "access.h"

namespace lbd::gpu {

struct PickJob {
  Layout layout;
  int64_t activation, biases, bias_stride;
  const void* x;
  const float* bias;  // May be null.
  const Draw* draws;
  int64_t* entries;
  float* weights;
};

template <class X>
LBD_DEVICE void pick_flips(const PickJob& job) {
  const int64_t example = thread_number();
  if (example >= job.layout.examples) return;
  const Pick pick = pick_flip(job.layout, example, job.draws[example], [&](int64_t p) {
    const float bias = job.bias ? job.bias[p / job.bias_stride % job.biases] : 0.0f;
    const float x = widen(static_cast<const X*>(job.x)[p]);
    return activate(Activation(job.activation), x + bias).value;
  });
  job.entries[example] = pick.entry;
  job.weights[example] = pick.weight;
}

LBD_KERNEL(pick_float32, PickJob, pick_flips<float32>)
LBD_KERNEL(pick_bfloat16, PickJob, pick_flips<bfloat16>)
LBD_KERNEL(pick_float16, PickJob, pick_flips<float16>)

}  // namespace lbd::gpu
