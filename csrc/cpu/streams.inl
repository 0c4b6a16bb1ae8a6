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
