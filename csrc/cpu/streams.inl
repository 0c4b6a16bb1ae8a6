// Tensors, a chunk at a time. Arithmetic is always in float32: 16-bit tensors pass
// through a buffer in L1.

inline int chunk_length(int64_t position, int64_t end) {
  return int(std::min<int64_t>(kChunk, end - position));
}

template <class T>
LBD_INLINE T load(const float* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
LBD_INLINE void store(float* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Between float32 and either dtype of 16 bits.
LBD_INLINE void widen_run(Dtype dtype, const uint16_t* in, float* out, int n) {
  if (dtype == Dtype::kFloat16) return widen_float16(in, out, n);
  for (int i = 0; i < n; ++i) out[i] = from_bfloat16(in[i]);
}

LBD_INLINE void narrow_run(Dtype dtype, const float* in, uint16_t* out, int n) {
  if (dtype == Dtype::kFloat16) return narrow_float16(in, out, n);
  for (int i = 0; i < n; ++i) out[i] = to_bfloat16(in[i]);
}

class Stream {
 public:
  Stream(const void* data, Dtype dtype)
      : data_(static_cast<char*>(const_cast<void*>(data))),
        dtype_(dtype),
        item_size_(dtype == Dtype::kFloat32 ? 4 : 2) {}

  const float* read(int64_t position, int n) {
    if (dtype_ == Dtype::kFloat32) return at<float>(position);
    widen_run(dtype_, at<uint16_t>(position), buffer_, n);
    return buffer_;
  }

  // Where to put the chunk, before calling write(). A null tensor discards it.
  float* destination(int64_t position) {
    return data_ && dtype_ == Dtype::kFloat32 ? at<float>(position) : buffer_;
  }

  void write(int64_t position, int n) {
    if (!data_ || dtype_ == Dtype::kFloat32) return;
    narrow_run(dtype_, buffer_, at<uint16_t>(position), n);
  }

  // The address to prefetch for an element, which may lie past the end.
  uintptr_t address(int64_t position) const {
    return data_ ? uintptr_t(data_) + position * item_size_ : uintptr_t(buffer_);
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
