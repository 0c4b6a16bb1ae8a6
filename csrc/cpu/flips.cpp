#include "flips.h"

#include "../common/activations.h"
#include "../common/bernoulli.h"
#include "../common/philox.h"
#include "scalars.h"

namespace lbd::cpu {
namespace {

// What the mask multiplies.
template <class Job>
float mask_input(const Job& job, int64_t p) {
  const Fused& fused = job.fused;
  const float bias = fused.bias ? fused.bias[p / fused.bias_stride % fused.biases] : 0.0f;
  return activate(fused.activation, read(job.x, job.dtype, p) + bias).value;
}

struct Element {
  template <class Job>
  Element(const Job& job, int64_t p) : feature(p / job.layout.inner % job.layout.features) {
    const PhiloxWords c = philox(uint64_t(p) / kDrawsPerCounter, job.noise.key);
    const uint32_t words[] = {c.w0, c.w1, c.w2, c.w3};
    u = uniform(float(uint16_t(words[p % kDrawsPerCounter / 2] >> (p % 2 * 16))));
    keep = job.noise.keep[feature];
    input = mask_input(job, p);
  }

  int64_t feature;
  float u, keep, input;
};

}  // namespace

void pick_flips(const Forward& job, const Draw* draws, int64_t* entries, float* weights) {
  const auto input = [&](int64_t p) { return mask_input(job, p); };
  for (int64_t example = 0; example < job.layout.examples; ++example) {
    const Pick pick = pick_flip(job.layout, example, draws[example], input);
    entries[example] = pick.entry;
    weights[example] = pick.weight;
  }
}

void flip_elements(const Forward& job) {
  for (int64_t example = 0; example < job.layout.examples; ++example) {
    const int64_t p = job.flips[example];
    if (p < 0 || p >= job.layout.numel) continue;
    const Element element(job, p);
    float value = element.input * flipped_mask(element.u, element.keep);
    if (job.fused.residual) value += read(job.fused.residual, job.output_dtype, p);
    write(job.y, job.output_dtype, p, value);
  }
}

void add_flip_corrections(const Backward& job, float* grad_logit) {
  const SecondPass& second = job.second;
  for (int64_t example = 0; example < job.layout.examples; ++example) {
    const int64_t p = second.flips[example];
    if (p < 0 || p >= job.layout.numel) continue;
    const Element element(job, p);
    const float g = read(job.grad_y, job.output_dtype, p) * element.input;
    grad_logit[element.feature] +=
        flip_correction(element.u, element.keep, g, second.gap[example], second.weight[example]);
  }
}

}  // namespace lbd::cpu
