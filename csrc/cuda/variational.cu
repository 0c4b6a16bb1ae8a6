// Local reparameterisation and the KL. A thread takes one group.
#include "../common/variational.h"
#include "noise.h"
#include "reduce.h"

namespace lbd::gpu {

// Forward, the input is the mean and the output is the sample. Backward, they are the sample's
// gradient and the variance's.
struct SampleJob {
  Extent extent;
  Key key;
  const void *input, *variance;
  void* output;
};

template <class X, class V, bool kBackward>
LBD_DEVICE void sample_sweep(const SampleJob& job) {
  if (const Group access{job.extent, thread_number() * kGroup};
      access.position < job.extent.numel) {
    const Lanes<> in = access.load<X>(job.input), v = access.load<V>(job.variance);
    Lanes<> out = uniforms(job.key.get(), access.position);
    LBD_EACH_LANE(i, kGroup / 2) {
      const NormalPair pair = normal_pair(out[2 * i], out[2 * i + 1]);
      out[2 * i] = pair.even;
      out[2 * i + 1] = pair.odd;
    }
    if constexpr (kBackward) {
      LBD_EACH_LANE(lane, kGroup) out[lane] = variance_gradient(in[lane], v[lane], out[lane]);
      access.store<V>(job.output, out);
    } else {
      LBD_EACH_LANE(lane, kGroup) out[lane] = sample(in[lane], v[lane], out[lane]);
      access.store<X>(job.output, out);
    }
  }
}

struct KlTensor {
  int64_t first_block;  // Rising. Places that no tensor takes have one past the grid's end.
  Extent extent;
  const void* weight;
  const float* log_sigma2;
  float *grad_weight, *grad_log_sigma2;  // Both or neither are null.
};

// The tensors' addresses travel as the kernel's arguments, so nothing is copied to the device.
constexpr int kKlTensors = 32;

struct KlJob {
  float* sums;  // [blocks]
  double k1, k2, k3;
  KlTensor tensors[kKlTensors];
};

template <class X, bool kGradients>
LBD_DEVICE float kl_of(const KlJob& job, const KlTensor& tensor, Group group) {
  const KlConstants k{float(job.k1), float(job.k2), float(job.k3)};
  Lanes<> weight = group.load<X>(tensor.weight);  // Past the end it is 0, and has no KL.
  Lanes<> log_sigma2 = group.load<float>(tensor.log_sigma2), slopes;
  float total = 0.0f;
  LBD_EACH_LANE(lane, kGroup) {
    const float t = minus_log_alpha(weight[lane], log_sigma2[lane]), a = k.k3 * t - k.k2;
    const KlTerm term = kl_term(t, a, __expf(-fabsf(t)), __expf(-fabsf(a)), k);
    total += term.kl;
    weight[lane] = kl_weight_gradient(weight[lane], term.slope);
    slopes[lane] = -term.slope;
  }
  if constexpr (kGradients) {
    group.store<float>(tensor.grad_weight, weight);
    group.store<float>(tensor.grad_log_sigma2, slopes);
  }
  return total;
}

template <class X>
LBD_DEVICE void kl_sweep(const KlJob& job) {
  int index = 0;
#pragma unroll
  for (int step = kKlTensors / 2; step > 0; step /= 2) {
    if (uint32_t(job.tensors[index + step].first_block) <= blockIdx.x) index += step;
  }
  const KlTensor& tensor = job.tensors[index];
  const uint32_t block = blockIdx.x - uint32_t(tensor.first_block);
  const Group group{tensor.extent, (int64_t{block} * kThreads + threadIdx.x) * kGroup};
  float total = 0.0f;
  if (group.position < tensor.extent.numel) {
    total = tensor.grad_weight ? kl_of<X, true>(job, tensor, group)
                               : kl_of<X, false>(job, tensor, group);
  }
  total = block_sum(total);
  if (threadIdx.x == 0) job.sums[blockIdx.x] = total;
}

#define LBD_SAMPLE_KERNELS(X, V)                                             \
  LBD_KERNEL(sample_forward_##X##_##V, SampleJob, sample_sweep<X, V, false>) \
  LBD_KERNEL(sample_backward_##X##_##V, SampleJob, sample_sweep<X, V, true>)

LBD_SAMPLE_KERNELS(float32, float32)
LBD_SAMPLE_KERNELS(bfloat16, bfloat16)
LBD_SAMPLE_KERNELS(bfloat16, float32)
LBD_SAMPLE_KERNELS(float16, float16)
LBD_SAMPLE_KERNELS(float16, float32)
LBD_KERNEL(kl_float32, KlJob, kl_sweep<float32>)
LBD_KERNEL(kl_bfloat16, KlJob, kl_sweep<bfloat16>)
LBD_KERNEL(kl_float16, KlJob, kl_sweep<float16>)

}  // namespace lbd::gpu
