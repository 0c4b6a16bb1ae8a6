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
// to the floats at terms(), then call done(). After finish(), sums[j] for j < width belongs to the
// index j places after that of `begin`. `sums` needs room for width + kChunk floats.
class Tally {
 public:
  Tally(int64_t count, int64_t stride, int64_t begin, float* sums, int64_t width)
      : sums_(sums), count_(count), stride_(stride), left_(stride - begin % stride), width_(width) {
    std::fill_n(sums, width + (direct() ? kChunk : 0), 0.0f);
    if (!direct()) std::fill_n(waiting_, kChunk + kOvershoot, 0.0f);
  }

  float* terms() { return direct() ? sums_ + index_ : waiting_; }

  void done(int n) {
    if (count_ == 1) return;  // The terms pile up until finish().
    if (direct()) {
      index_ = (index_ + n) % count_;
      return;
    }
    for (int i = 0; i < n;) {
      const int length = int(std::min<int64_t>(left_, n - i));
      sums_[index_] += sum(waiting_ + i, length);
      i += length;
      if ((left_ -= length) == 0) {
        left_ = stride_;
        if (++index_ == count_) index_ = 0;
      }
    }
    fill(waiting_, n, 0.0f);
  }

  void finish() {
    if (count_ == 1) sums_[0] = sum(waiting_, kChunk);
    if (!direct() || width_ < count_) return;
    for (int64_t folded = 0; folded < kChunk; folded += count_) {
      const float* spill = sums_ + count_ + folded;
      const int64_t length = std::min(count_, kChunk - folded);
      for (int64_t j = 0; j < length; ++j) sums_[j] += spill[j];
    }
  }

 private:
  // Then terms go straight onto the sums, and spill past their end where the axis wraps round.
  bool direct() const { return stride_ == 1 && count_ > 1; }

  alignas(64) float waiting_[kChunk + kOvershoot];
  float* sums_;
  int64_t count_, stride_, left_, width_;
  int64_t index_ = 0;
};
