// Tensors and noise, a chunk at a time. Arithmetic is always in float32: 16-bit tensors pass
// through a buffer in L1.

class Stream {
 public:
  Stream(const void* data, Dtype dtype)
      : data_(static_cast<char*>(const_cast<void*>(data))),
        dtype_(dtype),
        item_size_(dtype == Dtype::kFloat32 ? 4 : 2) {}

  const float* read(int64_t position, int n) {
    if (dtype_ == Dtype::kFloat32) return at<float>(position);
    const uint16_t* in = at<uint16_t>(position);
    if (dtype_ == Dtype::kFloat16) {
      widen_float16(in, buffer_, n);
    } else {
      for (int i = 0; i < n; ++i) buffer_[i] = from_bfloat16(in[i]);
    }
    return buffer_;
  }

  // Where to put the chunk, before calling write(). A null tensor discards it.
  float* destination(int64_t position) {
    return data_ && dtype_ == Dtype::kFloat32 ? at<float>(position) : buffer_;
  }

  void write(int64_t position, int n) {
    if (!data_ || dtype_ == Dtype::kFloat32) return;
    uint16_t* out = at<uint16_t>(position);
    if (dtype_ == Dtype::kFloat16) {
      narrow_float16(buffer_, out, n);
    } else {
      for (int i = 0; i < n; ++i) out[i] = to_bfloat16(buffer_[i]);
    }
  }

  // Asks for the cache lines of kBatch elements. They may lie past the end: nothing is read.
  LBD_INLINE void prefetch(int64_t position) const {
    if (!data_) return;
    const uintptr_t first = reinterpret_cast<uintptr_t>(data_) + position * item_size_;
    for (int offset = 0; offset < kBatch * item_size_; offset += 64) {
      LBD_PREFETCH(reinterpret_cast<const void*>(first + offset));
    }
  }

 private:
  template <class T>
  T* at(int64_t position) const {
    return reinterpret_cast<T*>(data_) + position;
  }

  alignas(64) float buffer_[kChunk];
  char* data_;
  Dtype dtype_;
  int item_size_;
};

// Fills bits with the draws of entries [first, first + n), in whole batches; first is a multiple
// of kBatch. Philox keeps the memory bus idle, so the streams' elements are fetched meanwhile.
template <class... Streams>
LBD_INLINE void draw(uint64_t key, int64_t first, int64_t n, uint16_t* bits,
                     const Streams&... streams) {
  for (int64_t i = 0; i < n; i += kBatch) {
    (streams.prefetch(first + i), ...);
    draw_batch(uint64_t(first + i) / kDrawsPerCounter, key, bits + i);
  }
}
