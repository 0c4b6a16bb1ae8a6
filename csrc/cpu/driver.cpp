#include "driver.h"

#include <algorithm>
#include <memory>
#include <new>
#include <numeric>
#include <optional>

#include "keep_prob.h"
#include "flips.h"
#include "scalars.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace lbd::cpu {
namespace {

// Blocks depend on the layout alone, so the order of every sum is the same on any thread count.
struct Blocks {
  explicit Blocks(const Layout& layout, int64_t biases = 1) : numel(layout.numel) {
    constexpr int64_t kSmallest = 16384, kMost = 512;
    // Each block pays to clear and merge its partial sums: give it 16 elements for each of them,
    // unless that leaves too few blocks to share out.
    const int64_t sums = std::max({layout.features, layout.channels, biases});
    const int64_t amortised = std::min(16 * sums, numel / 16);
    size = std::max({kSmallest, numel / kMost, amortised});
    // Channel masks are drawn for a whole example, so a block takes whole ones if they are small.
    const bool small = layout.example_stride <= 8 * size && layout.examples >= 16;
    const int64_t unit = !layout.channels ? kChunk : small ? layout.example_stride : layout.run();
    size = (size + unit - 1) / unit * unit;
    count = (numel + size - 1) / size;
  }
  explicit Blocks(int64_t numel) : Blocks(Layout{numel, 1, 1, 1, 1, 0}) {}
  int64_t begin(int64_t block) const { return block * size; }
  int64_t end(int64_t block) const { return std::min(numel, (block + 1) * size); }

  int64_t numel, size, count;
};

// Calls body(first, last) for each thread's run of tasks.
template <class Body>
void share_out(const Executor& executor, int64_t tasks, Body body) {
  if (tasks == 1) return body(0, 1);
  const auto run = [](int64_t first, int64_t last, void* context) {
    (*static_cast<Body*>(context))(first, last);
  };
  // torch catches what a task throws, and allocation is all that can fail in one.
  if (executor.parallel_for(0, tasks, 1, run, &body) != 0) throw std::bad_alloc();
}

template <class Body>
void for_each_block(const Executor& executor, const Blocks& blocks, Body body) {
  share_out(executor, blocks.count, [&](int64_t first, int64_t last) {
    for (int64_t block = first; block < last; ++block) body(block);
  });
}

// A gradient along an axis of `count` indices, summed block by block. Each run of `stride`
// elements touches `each` indices, the next ones round the axis.
class Reduction {
 public:
  Reduction(const Blocks& blocks, int64_t count, int64_t stride, int64_t each) : count_(count) {
    int64_t widest = 0;
    partials_.reserve(blocks.count);
    for (int64_t block = 0; block < blocks.count; ++block) {
      const int64_t first = blocks.begin(block) / stride * each;
      const int64_t last = ((blocks.end(block) - 1) / stride + 1) * each;
      partials_.push_back({first % count, std::min(last - first, count), nullptr});
      widest = std::max(widest, partials_.back().width);
    }
    const int64_t lines = (widest + kChunk + 15) / 16;
    scratch_.reset(new CacheLine[blocks.count * lines]);
    for (int64_t block = 0; block < blocks.count; ++block) {
      partials_[block].sums = reinterpret_cast<float*>(&scratch_[block * lines]);
    }
  }

  const Partial& operator[](int64_t block) const { return partials_[block]; }

  void merge(float* out) const {
    std::fill_n(out, count_, 0.0f);
    for (const Partial& partial : partials_) {
      const int64_t before_wrap = std::min(partial.width, count_ - partial.first);
      for (int64_t j = 0; j < before_wrap; ++j) out[partial.first + j] += partial.sums[j];
      for (int64_t j = before_wrap; j < partial.width; ++j) out[j - before_wrap] += partial.sums[j];
    }
  }

 private:
  int64_t count_;
  std::vector<Partial> partials_;
  std::unique_ptr<CacheLine[]> scratch_;  // Each block's sums start on a line of their own.
};

// glibc maps a buffer of 32 MB or more afresh, and faulting it in 4 kB at a time takes longer
// than the sweep. The advice is only a hint, so its failure does not matter.
void advise_huge_pages([[maybe_unused]] void* output, [[maybe_unused]] int64_t numel,
                       [[maybe_unused]] Dtype dtype) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t bytes = numel * (dtype == Dtype::kFloat32 ? 4 : 2);
  if (!output || bytes < 16 * kHugePage) return;
  const uintptr_t address = reinterpret_cast<uintptr_t>(output);
  const uintptr_t first = (address + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t last = (address + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

// As in Blocks, a block of rows depends on the shape alone, and pays for its partial sums.
int64_t rows_in_block(const AddNorm& job) {
  constexpr int64_t kSmallest = 16384, kMost = 512;
  const int64_t amortised = std::min<int64_t>(32, job.rows / 16);
  return std::max({kSmallest / job.width + 1, job.rows / kMost, amortised});
}

// The bias, the weight and the shift in float32. One that is absent has no effect.
std::vector<CacheLine> widened(const NormVectors& vectors, int64_t width) {
  std::vector<CacheLine> lines((kNormVectors * width + 15) / 16);
  for (int v = 0; v < kNormVectors; ++v) {
    float* out = reinterpret_cast<float*>(lines.data()) + v * width;
    const NormVector vector = vectors[v];
    if (vector.values) {
      for (int64_t i = 0; i < width; ++i) out[i] = read(vector.values, vector.dtype, i);
    } else {
      std::fill_n(out, width, v == 1 ? 1.0f : 0.0f);
    }
  }
  return lines;
}

}  // namespace

std::vector<float> keep_probs(const float* keep_logit, int64_t features) {
  std::vector<float> keep(features);
  // A sigmoid in float32 vectorises, and settles all but the logits near a boundary between levels.
  for (int64_t i = 0; i < features; ++i) {
    const float logit = keep_logit[i];
    keep[i] = 65536.0f / (1.0f + exp_near(std::fabs(logit) < 11.0f ? -logit : 0.0f)) + 0.5f;
  }
  for (int64_t i = 0; i < features; ++i) {
    const float level = float(int(keep[i]));
    const bool settled =
        std::fabs(keep_logit[i]) < 11.0f && std::fabs(keep[i] - level - 0.5f) < 0.47f;
    keep[i] = settled ? level * 0x1p-16f : keep_prob(keep_logit[i]);
  }
  return keep;
}

void forward(const Executor& executor, const Forward& job) {
  advise_huge_pages(job.y, job.layout.numel, job.output_dtype);
  advise_huge_pages(job.antithetic, job.layout.numel, job.output_dtype);
  const Blocks blocks(job.layout);
  for_each_block(executor, blocks, [&](int64_t block) {
    executor.sweeps.forward(job, blocks.begin(block), blocks.end(block));
  });
  if (job.flips && !job.layout.channels) flip_elements(job);
}

void backward(const Executor& executor, const Backward& job, float* grad_logit, float* grad_bias) {
  const Layout& layout = job.layout;
  advise_huge_pages(job.grad_x, layout.numel, job.dtype);
  const Blocks blocks(layout, job.fused.biases);
  const Reduction logits(blocks, layout.features,
                         layout.channels ? layout.example_stride : layout.inner,
                         layout.channels ? layout.channels : 1);
  std::optional<Reduction> biases;
  if (grad_bias) biases.emplace(blocks, job.fused.biases, job.fused.bias_stride, 1);

  for_each_block(executor, blocks, [&](int64_t block) {
    const Partials partials{logits[block], biases ? (*biases)[block] : Partial{}};
    executor.sweeps.backward(job, blocks.begin(block), blocks.end(block), partials);
  });

  if (grad_bias) biases->merge(grad_bias);
  if (!grad_logit) return;
  logits.merge(grad_logit);
  if (job.second.flips && !layout.channels) add_flip_corrections(job, grad_logit);
}

void sample_forward(const Executor& executor, const Sample& job) {
  advise_huge_pages(job.output, job.numel, job.dtype);
  const Blocks blocks(job.numel);
  for_each_block(executor, blocks, [&](int64_t block) {
    executor.sweeps.sample_forward(job, blocks.begin(block), blocks.end(block));
  });
}

void sample_backward(const Executor& executor, const Sample& job) {
  advise_huge_pages(job.output, job.numel, job.variance_dtype);
  const Blocks blocks(job.numel);
  for_each_block(executor, blocks, [&](int64_t block) {
    executor.sweeps.sample_backward(job, blocks.begin(block), blocks.end(block));
  });
}

float kl(const Executor& executor, const Kl& job) {
  advise_huge_pages(job.grad_weight, job.numel, Dtype::kFloat32);
  advise_huge_pages(job.grad_log_sigma2, job.numel, Dtype::kFloat32);
  const Blocks blocks(job.numel);
  std::vector<double> sums(blocks.count);
  for_each_block(executor, blocks, [&](int64_t block) {
    sums[block] = executor.sweeps.kl(job, blocks.begin(block), blocks.end(block));
  });
  return float(std::accumulate(sums.begin(), sums.end(), 0.0));
}

void attention_forward(const Executor& executor, const Attention& job) {
  share_out(executor, job.batch * job.heads * job.query_tiles(), [&](int64_t first, int64_t last) {
    executor.sweeps.attention_forward(job, first, last);
  });
}

void attention_backward(const Executor& executor, const Attention& job) {
  const int64_t tasks = job.batch / job.batches_in_task() * job.heads;
  share_out(executor, tasks, [&](int64_t first, int64_t last) {
    executor.sweeps.attention_backward(job, first, last);
  });
}

void add_norm_forward(const Executor& executor, const AddNorm& job, const NormVectors& vectors) {
  advise_huge_pages(job.sum, job.rows * job.width, job.sum_dtype);
  advise_huge_pages(job.y, job.rows * job.width, job.output_dtype);
  const std::vector<CacheLine> wide = widened(vectors, job.width);
  const int64_t rows = rows_in_block(job);
  share_out(executor, (job.rows + rows - 1) / rows, [&](int64_t first, int64_t last) {
    executor.sweeps.add_norm_forward(job, reinterpret_cast<const float*>(wide.data()),
                                     {first, last, rows});
  });
}

void add_norm_backward(const Executor& executor, const AddNorm& job, const NormVectors& vectors,
                       float* grad_logit) {
  advise_huge_pages(job.grad_x, job.rows * job.width, job.dtype);
  advise_huge_pages(job.residual, job.rows * job.width, job.sum_dtype);
  const std::vector<CacheLine> wide = widened(vectors, job.width);
  const int64_t rows = rows_in_block(job), blocks = (job.rows + rows - 1) / rows;
  const int64_t each = kNormVectors * job.width;
  const std::unique_ptr<float[]> shares(new float[blocks * each]);
  std::vector<double> logit_shares(blocks);
  share_out(executor, blocks, [&](int64_t first, int64_t last) {
    executor.sweeps.add_norm_backward(job, reinterpret_cast<const float*>(wide.data()),
                                      {first, last, rows}, shares.get(), logit_shares.data());
  });
  for (int v = 0; v < kNormVectors; ++v) {
    if (!vectors[v].gradient) continue;
    float* sums = shares.get() + v * job.width;
    for (int64_t block = 1; block < blocks; ++block) {
      for (int64_t i = 0; i < job.width; ++i) sums[i] += sums[block * each + i];
    }
    const NormVector vector = vectors[v];
    for (int64_t i = 0; i < job.width; ++i) write(vector.gradient, vector.dtype, i, sums[i]);
  }
  if (!grad_logit) return;
  *grad_logit = float(std::accumulate(logit_shares.begin(), logit_shares.end(), 0.0));
}

}  // namespace lbd::cpu
