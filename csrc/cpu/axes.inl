// Moving values between an axis (features, channels or examples) and the elements of a chunk.
//
// Element p lies at index (p / stride) % count of an axis. Expanding each axis to one value per
// element lets a single flat loop serve every shape, and vectorise across short rows.

// Reads an axis: one value for each element of a chunk.
class Spread {
 public:
  Spread(const float* values, int64_t count, int64_t stride)
      : values_(values), count_(count), stride_(count == 1 ? INT64_MAX : stride) {}

  const float* at(int64_t position, int n) {
    return stride_ == 1 ? cycle(position % count_, n) : runs(position, n);
  }

 private:
  const float* cycle(int64_t index, int n) {
    if (index + n <= count_) return values_ + index;
    // The buffer holds the values from `base` on, and then the axis over and over.
    const int64_t base = std::max<int64_t>(count_ - kChunk, 0);
    if (!filled_) {
      filled_ = int(count_ - base);
      std::memcpy(buffer_, values_ + base, filled_ * sizeof(float));
      for (const float* from = base ? values_ : buffer_; filled_ < 2 * kChunk;) {
        const int length = std::min(filled_, 2 * kChunk - filled_);
        std::memcpy(buffer_ + filled_, from, length * sizeof(float));
        filled_ += length;
      }
    }
    return buffer_ + (index - base);
  }

  const float* runs(int64_t position, int n) {
    if (position + n <= run_end_ && n <= filled_) return buffer_;
    int64_t index = position / stride_ % count_;
    int64_t left = stride_ - position % stride_;
    run_end_ = left >= n ? position + left : 0;
    filled_ = n;
    for (int i = 0; i < n; left = stride_) {
      const int stop = i + int(std::min<int64_t>(left, n - i));
      fill(buffer_ + i, stop - i, values_[index]);  // The next run overwrites the excess.
      i = stop;
      if (++index == count_) index = 0;
    }
    return buffer_;
  }

  alignas(64) float buffer_[2 * kChunk];
  const float* values_;
  int64_t count_, stride_;
  int filled_ = 0;
  int64_t run_end_ = 0;  // While positions are below this, the buffer holds their one value.
};

// Sums onto an axis, from consecutive chunks that start at `begin`. For each chunk, add its terms
// to the floats at terms(), then call done(). finish() gives `width` sums: the j-th belongs to the
// index j places after that of `begin`.
class Tally {
 public:
  Tally(int64_t count, int64_t stride, int64_t begin, int64_t width)
      : count_(count),
        stride_(count == 1 ? 1 : stride),
        left_(stride_ - begin % stride_),
        width_(width),
        sums_(width + kChunk + kOvershoot) {}

  // With stride 1 the terms go straight onto the sums, and spill past their end where the axis
  // wraps round. Otherwise they wait in that spare chunk to be summed run by run.
  float* terms() { return sums_.data() + (stride_ == 1 ? index_ : width_); }

  void done(int n) {
    if (stride_ == 1) {
      index_ = (index_ + n) % count_;
      return;
    }
    float* waiting = terms();
    for (int i = 0; i < n;) {
      const int length = int(std::min<int64_t>(left_, n - i));
      sums_[index_] += sum(waiting + i, length);
      i += length;
      if ((left_ -= length) == 0) {
        left_ = stride_;
        if (++index_ == count_) index_ = 0;
      }
    }
    std::memset(waiting, 0, n * sizeof(float));
  }

  const float* finish() {
    float* sums = sums_.data();
    if (count_ == 1) {
      sums[0] = sum(sums, kChunk);
    } else if (stride_ == 1 && width_ == count_) {
      for (int64_t done = 0; done < kChunk; done += count_) {
        const float* spill = sums + count_ + done;
        const int64_t length = std::min(count_, kChunk - done);
        for (int64_t j = 0; j < length; ++j) sums[j] += spill[j];
      }
    }
    return sums;
  }

 private:
  int64_t count_, stride_, left_, width_;
  int64_t index_ = 0;
  std::vector<float> sums_;
};
