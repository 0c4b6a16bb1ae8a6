// Drawing the noise, and running an operation over it.

constexpr int kWidth = sizeof(Floats) / sizeof(float);

struct Idle {
  LBD_INLINE void operator()(int) const {}
};

// Fills bits with the draws of entries [first, first + n), in whole batches.
// first is a multiple of kBatch.
inline void draw(uint64_t key, int64_t first, int64_t n, uint16_t* bits) {
  for (int64_t i = 0; i < n; i += kBatch) {
    draw_batch(uint64_t(first + i) / kDrawsPerCounter, key, bits + i, Idle{});
  }
}

// Feeds the uniforms of entries [begin, end) to an operation, a chunk at a time.
//
// Philox needs only the ALUs and the operation mostly memory. So the next chunk is drawn, and its
// elements prefetched, in between the instructions that use this one. On Zen 3 that takes a fifth
// less time than doing them in turn.
class NoiseFeed {
 public:
  NoiseFeed(uint64_t key, int64_t begin, int64_t end) : key_(key), end_(end) {
    draw(key, begin, chunk_length(begin, end), bits_[0]);
  }

  // Calls op(i, u) over the next chunk, which starts at `position`. u holds the uniform of its
  // i-th element, or a vector of them from there on.
  template <class Op, class... Streams>
  LBD_INLINE void run(int64_t position, Op op, const Streams&... streams) {
    const uint16_t* bits = bits_[current_];
    const int64_t next = position + kChunk;
    if (next >= end_) {
      const int n = chunk_length(position, end_);
      int i = 0;
      for (; i + kWidth <= n; i += kWidth) op(i, uniform(load_draws(bits + i)));
      for (; i < n; ++i) op(i, uniform(float(bits[i])));
      return;
    }
    uint16_t* next_bits = bits_[current_ ^= 1];
    const uint64_t key = key_;
    for (int i = 0; i < kChunk; i += kBatch) {
      const Piece<Op, sizeof...(streams)> piece{op, bits, i, {streams.address(next + i)...}};
      draw_batch(uint64_t(next + i) / kDrawsPerCounter, key, next_bits + i, piece);
    }
  }

 private:
  template <class Op, int kStreams>
  struct Piece {
    LBD_INLINE void operator()(int piece) const {
      LBD_UNROLL
      for (int j = 0; j < kBatch / kPieces; j += kWidth) {
        const int offset = piece * (kBatch / kPieces) + j;
        if (offset % 16 == 0) {  // Once for each cache line of floats.
          LBD_UNROLL
          for (int s = 0; s < kStreams; ++s) {
            LBD_PREFETCH(reinterpret_cast<const void*>(ahead[s] + offset * sizeof(float)));
          }
        }
        op(batch + offset, uniform(load_draws(bits + batch + offset)));
      }
    }
    Op op;
    const uint16_t* bits;
    ptrdiff_t batch;
    uintptr_t ahead[kStreams];
  };

  alignas(64) uint16_t bits_[2][kChunk];
  uint64_t key_;
  int64_t end_;
  int current_ = 0;
};
