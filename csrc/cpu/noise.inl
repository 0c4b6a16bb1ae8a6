// Drawing the noise, and running an operation over it.

constexpr int kWidth = sizeof(Floats) / sizeof(float);

LBD_INLINE Floats splat(float value) { return value - Floats{}; }

LBD_INLINE float sum_of_lanes(Floats vector) {
  float lanes[kWidth];
  store(lanes, vector);
  LBD_UNROLL
  for (int half = kWidth / 2; half; half /= 2) {
    for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  }
  return lanes[0];
}

// Prefetches a batch of floats from each address, a piece at a time.
template <size_t kStreams>
struct Prefetch {
  LBD_INLINE void operator()(int piece) const {
    LBD_UNROLL
    for (int i = 0; i < kBatch / kPieces; i += 16) {
      const int64_t offset = (batch + piece * (kBatch / kPieces) + i) * sizeof(float);
      for (const uintptr_t address : ahead) {
        LBD_PREFETCH(reinterpret_cast<const void*>(address + offset));
      }
    }
  }
  const std::array<uintptr_t, kStreams>& ahead;
  int64_t batch;
};

// Fills bits with the draws of entries [first, first + n), in whole batches. first is a multiple
// of kBatch. Philox needs only the ALUs, so n floats from each address are prefetched between its
// rounds. Prefetching in bursts between batches made a 64 MB backward 8% slower on Zen 3.
template <size_t kStreams = 0>
LBD_NOINLINE void draw(uint64_t key, int64_t first, int64_t n, uint16_t* bits,
                       const std::array<uintptr_t, kStreams> ahead = {}) {
  for (int64_t i = 0; i < n; i += kBatch) {
    draw_batch(uint64_t(first + i) / kDrawsPerCounter, key, bits + i, Prefetch<kStreams>{ahead, i});
  }
}

// Calls op(i, u) over the chunk of n entries at `position`, and prefetches the streams' next one.
// u holds the uniform of the chunk's i-th element, or a vector of them from there on.
template <class Op, class... Streams>
LBD_INLINE void with_uniforms(uint64_t key, int64_t position, int n, Op op,
                              const Streams&... streams) {
  alignas(64) uint16_t bits[kChunk];
  draw<sizeof...(streams)>(key, position, n, bits, {streams.address(position + kChunk)...});
  int i = 0;
  LBD_UNROLL_4
  for (; i + kWidth <= n; i += kWidth) op(i, uniform(load_draws(bits + i)));
  for (; i < n; ++i) op(i, uniform(float(bits[i])));
}
