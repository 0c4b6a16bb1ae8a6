#include "driver.h"

#include <algorithm>
#include <memory>
#include <new>
#include <numeric>

#include "../common/keep_prob.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace lbd::cpu {
namespace {

// Blocks depend on the layout alone, so the order of every sum is the same on any thread count.
struct Blocks {
  explicit Blocks(const Layout& layout) : numel(layout.numel) {
    constexpr int64_t kSmallest = 16384, kMost = 512;
    // Each block pays to clear and merge its partial sums: give it 16 elements for each of them,
    // unless that leaves too few blocks to share out.
    const int64_t amortised = std::min(16 * std::max(layout.features, layout.channels), numel / 16);
    size = std::max({kSmallest, numel / kMost, amortised});
    size = (size + kChunk - 1) / kChunk * kChunk;
    count = (numel + size - 1) / size;
  }
  explicit Blocks(int64_t numel) : Blocks(Layout{numel, 1, 1, 1, 1, 0}) {}
  int64_t begin(int64_t block) const { return block * size; }
  int64_t end(int64_t block) const { return std::min(numel, (block + 1) * size); }

  int64_t numel, size, count;
};

template <class Body>
void for_each_block(const Executor& executor, const Blocks& blocks, Body body) {
  if (blocks.count == 1) return body(0);
  const auto run = [](int64_t first, int64_t last, void* context) {
    for (int64_t block = first; block < last; ++block) (*static_cast<Body*>(context))(block);
  };
  // torch catches what a block throws, and allocation is all that can fail in one.
  if (executor.parallel_for(0, blocks.count, 1, run, &body) != 0) throw std::bad_alloc();
}

// The features that elements [begin, end) can touch.
Partial features_of(const Layout& layout, int64_t begin, int64_t end) {
  const int64_t stride = layout.channels ? layout.example_stride : layout.inner;
  const int64_t each = layout.channels ? layout.channels : 1;
  const int64_t first = begin / stride * each, last = ((end - 1) / stride + 1) * each;
  return {first % layout.features, std::min(last - first, layout.features), nullptr};
}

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

}  // namespace

std::vector<float> keep_probs(const float* keep_logit, int64_t features) {
  std::vector<float> keep(features);
  for (int64_t i = 0; i < features; ++i) keep[i] = keep_prob(keep_logit[i]);
  return keep;
}

void forward(const Executor& executor, const Forward& job) {
  advise_huge_pages(job.y, job.layout.numel, job.dtype);
  advise_huge_pages(job.antithetic, job.layout.numel, job.dtype);
  const Blocks blocks(job.layout);
  for_each_block(executor, blocks, [&](int64_t block) {
    executor.sweeps.forward(job, blocks.begin(block), blocks.end(block));
  });
}

void backward(const Executor& executor, const Backward& job, float* grad_logit) {
  advise_huge_pages(job.grad_x, job.layout.numel, job.dtype);
  const Blocks blocks(job.layout);
  std::vector<Partial> partials;
  int64_t widest = 0;
  for (int64_t block = 0; block < blocks.count; ++block) {
    partials.push_back(features_of(job.layout, blocks.begin(block), blocks.end(block)));
    widest = std::max(widest, partials.back().width);
  }
  // Each block's sums start on a cache line of their own.
  struct alignas(64) Line {
    float sums[16];
  };
  const int64_t lines = (widest + kChunk + 15) / 16;
  const std::unique_ptr<Line[]> scratch(new Line[blocks.count * lines]);

  for_each_block(executor, blocks, [&](int64_t block) {
    partials[block].sums = reinterpret_cast<float*>(&scratch[block * lines]);
    executor.sweeps.backward(job, blocks.begin(block), blocks.end(block), partials[block]);
  });

  const int64_t features = job.layout.features;
  std::fill_n(grad_logit, features, 0.0f);
  for (const Partial& partial : partials) {
    const int64_t before_wrap = std::min(partial.width, features - partial.first);
    for (int64_t j = 0; j < before_wrap; ++j) grad_logit[partial.first + j] += partial.sums[j];
    for (int64_t j = before_wrap; j < partial.width; ++j) {
      grad_logit[j - before_wrap] += partial.sums[j];
    }
  }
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

}  // namespace lbd::cpu
