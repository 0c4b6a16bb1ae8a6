// What attention's forward and backward share: reading rows, and a tile of scores with its masks.
//
// Scores are kept transposed, keys by queries. A vector then holds several queries, and the
// softmax's maximum and sum need no step across its lanes.

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();
// A word of the noise serves this many queries, and the words come for so many keys at a time.
constexpr int kNoiseQueries = 32, kNoiseKeys = 16;

// The bit of a word that each query takes, for a vector of queries from q on.
LBD_INLINE Integers bits_of_queries(int64_t q) {
  static constexpr uint32_t kBits[kNoiseQueries] = {
      1u << 0, 1u << 1, 1u << 8,  1u << 9,  1u << 16, 1u << 17, 1u << 24, 1u << 25,
      1u << 2, 1u << 3, 1u << 10, 1u << 11, 1u << 18, 1u << 19, 1u << 26, 1u << 27,
      1u << 4, 1u << 5, 1u << 12, 1u << 13, 1u << 20, 1u << 21, 1u << 28, 1u << 29,
      1u << 6, 1u << 7, 1u << 14, 1u << 15, 1u << 22, 1u << 23, 1u << 30, 1u << 31};
  Integers bits;
  std::memcpy(&bits, kBits + q % kNoiseQueries, sizeof bits);
  return bits;
}

LBD_INLINE Floats where_kept(int32_t word, Integers bits, Floats value) {
  return (bits & word) == 0 ? Floats{} : value;
}

// exp(x) for x <= 0. It is 0 below -50, so that no later product is subnormal, which is slow.
LBD_INLINE Floats exp_of_negative(Floats x) {
  constexpr float kLog2E = 1.44269504f, kShift = 0x1.8p23f + 127.0f;
  const Floats shifted = x * kLog2E + kShift;  // Its low bits are the exponent's.
  const Floats f = x * kLog2E - (shifted - kShift);
  Integers bits;
  std::memcpy(&bits, &shifted, sizeof bits);
  bits = (bits & 0xFF) << 23;
  Floats power;
  std::memcpy(&power, &bits, sizeof power);
  const Floats high = 0.0555071327f + f * (0.00967554133f + f * 0.00132764720f);
  const Floats value = power * (1.00000007f + f * (0.693146967f + f * (0.240221197f + f * high)));
  return x < -50.0f ? Floats{} : value;
}

// One head of a tensor.
class Rows {
 public:
  Rows(const Heads& tensor, int64_t batch, int64_t head)
      : tensor_(tensor), start_(batch * tensor.batch_stride + head * tensor.head_stride) {}

  template <class T>
  T* at(int64_t row) const {
    return static_cast<T*>(tensor_.data) + start_ + row * tensor_.row_stride;
  }

  // As floats. A boolean becomes what it adds to a score.
  void read(int64_t first, int64_t rows, int64_t column, int64_t n, float* to,
            int64_t to_row) const {
    for (int64_t row = first; row < first + rows; ++row, to += to_row) {
      if (tensor_.format == int64_t(Dtype::kFloat32)) {
        copy(at<float>(row) + column, n, to);
      } else if (tensor_.format == kBoolean) {
        const uint8_t* __restrict in = at<uint8_t>(row) + column;
        for (int64_t i = 0; i < n; ++i) to[i] = in[i] ? 0.0f : -kInfinity;
      } else if (tensor_.format == int64_t(Dtype::kFloat16)) {
        widen_float16(at<uint16_t>(row) + column, to, int(n));
      } else {
        const uint16_t* in = at<uint16_t>(row) + column;
        for (int64_t i = 0; i < n; ++i) to[i] = from_bfloat16(in[i]);
      }
    }
  }

  void write(int64_t first, int64_t rows, int64_t n, const float* from, int64_t from_row) const {
    for (int64_t row = first; row < first + rows; ++row, from += from_row) {
      if (tensor_.format == int64_t(Dtype::kFloat32)) {
        copy(from, n, at<float>(row));
      } else if (tensor_.format == int64_t(Dtype::kFloat16)) {
        narrow_float16(from, at<uint16_t>(row), int(n));
      } else {
        uint16_t* out = at<uint16_t>(row);
        for (int64_t i = 0; i < n; ++i) out[i] = to_bfloat16(from[i]);
      }
    }
  }

 private:
  static LBD_INLINE void copy(const float* from, int64_t n, float* to) {
    int64_t i = 0;
    for (; i + kWidth <= n; i += kWidth) store(to + i, load<Floats>(from + i));
    for (; i < n; ++i) to[i] = from[i];
  }

  const Heads& tensor_;
  int64_t start_;
};

// Walks one head's tiles. Matrices named _t have a column for each query, and kTile in a row.
struct Tiles {
  explicit Tiles(const Attention& job)
      : job(job),
        width(whole_vectors(job.width)),
        value_width(whole_vectors(job.value_width)),
        keep(keep_prob(float(job.keep_logit))),
        keys(job.keys * width),
        values(job.keys * value_width),
        queries(kTile * width),
        queries_t(width * kTile),
        largest(kTile),
        scores_t(kTile * kTile),
        bias_t(job.mask.data || job.causal ? kTile * kTile : 0) {}

  void start_head(int64_t batch_index, int64_t head_index) {
    const bool packed = batch == batch_index && head / job.group == head_index / job.group;
    batch = batch_index, head = head_index;
    if (packed) return;
    Rows(job.key, batch, head / job.group).read(0, job.keys, 0, job.width, keys, width);
    Rows(job.value, batch, head / job.group)
        .read(0, job.keys, 0, job.value_width, values, value_width);
  }

  void start_queries(int64_t first) {
    first_query = first, query_count = std::min<int64_t>(kTile, job.queries - first);
    columns = whole_vectors(query_count);
    read_queries(job.query, job.width, queries, width);
    transpose(queries, width, columns, width, queries_t, kTile, float(job.scale));
  }

  // This tile's rows of a tensor, and zeros for those that round it up.
  void read_queries(const Heads& tensor, int64_t n, float* to, int64_t to_row) const {
    Rows(tensor, batch, head).read(first_query, query_count, 0, n, to, to_row);
    std::fill(to + query_count * to_row, to + columns * to_row, 0.0f);
  }

  float* softmax() const {
    return job.softmax + 2 * ((batch * job.heads + head) * job.queries + first_query);
  }

  // Calls visit() for each tile that has any weight, with its scores and its mask ready.
  template <class Visit>
  void for_each_tile(Visit visit) {
    const int64_t end = job.causal ? std::min(job.keys, first_query + query_count) : job.keys;
    for (first_key = 0; first_key < end; first_key += kTile) {
      key_count = std::min<int64_t>(kTile, end - first_key);
      const bool biased = read_bias();
      if (!key_count) continue;
      const float* own = keys + first_key * width;
      multiply<0>(
          {own, width, 1, queries_t, kTile, scores_t, kTile, key_count, job.width, columns, false});
      for (int64_t i = 0; biased && i < key_count * kTile; i += kTile) {
        for (int64_t q = i; q < i + columns; q += kWidth) {
          store(scores_t + q, load<Floats>(scores_t + q) + load<Floats>(bias_t + q));
        }
      }
      draw_tile();
      visit();
    }
  }

  // For each key of the tile, the word whose bits are set for the kept weights of column q's run.
  const int32_t* kept(int64_t q) const { return words[q / kNoiseQueries]; }

  const Attention& job;
  const int64_t width, value_width;  // In whole vectors.
  const float keep;
  Scratch keys, values, queries, queries_t;
  Scratch largest;  // Of each query's scores: so far in forward, and of them all in backward.
  Scratch scores_t, bias_t;
  int64_t batch = -1, head = 0;
  int64_t first_query = 0, query_count = 0, columns = 0, first_key = 0, key_count = 0;

 private:
  // A weight is kept if its 16-bit number is below the level. The comparison goes from the low
  // bits to the high ones, for 32 queries at once.
  void draw_tile() {
    constexpr int kWords = 8 * kNoiseKeys, kDraws = 2 * kWords;
    const int64_t groups = (job.keys + kNoiseKeys - 1) / kNoiseKeys;
    const int64_t count = (key_count + kNoiseKeys - 1) / kNoiseKeys;
    const uint64_t start = (uint64_t(batch * job.heads + head) << 32) * kDrawsPerCounter;
    const int32_t level = keep == keep ? int32_t(keep * 65536.0f) : 0;  // The rate may be NaN.
    alignas(64) uint16_t draws[kTile / kNoiseKeys * kDraws];
    for (int64_t run = 0; run * kNoiseQueries < columns; ++run) {
      const int64_t group = (first_query / kNoiseQueries + run) * groups + first_key / kNoiseKeys;
      draw(job.noise_key, int64_t(start + group * kDraws), count * kDraws, draws);
      for (int64_t key = 0; key < count * kNoiseKeys; key += kWidth) {
        const uint16_t* own = draws + key / kNoiseKeys * kDraws + key % kNoiseKeys * 2;
        Integers word;
        std::memcpy(&word, own, sizeof word);
        Integers below = ((word & 511) - (level & 511)) >> 31;
        LBD_UNROLL
        for (int i = 1; i < 8; ++i) {
          std::memcpy(&word, own + 2 * kNoiseKeys * i, sizeof word);
          below = (below & ~word) | ((below | ~word) & -(level >> (8 + i) & 1));
        }
        std::memcpy(words[run] + key, &below, sizeof below);
      }
    }
  }

  // Returns whether it has filled bias_t. It may cut keys that have no weight off the tile's end.
  bool read_bias() {
    const bool masked = job.mask.data && read_mask();
    if (!job.causal || first_key + key_count <= first_query + 1) return masked;
    for (int64_t key = 0; key < key_count; ++key) {
      const int hidden = int(first_key + key - first_query);  // From so many queries.
      float* row = bias_t + key * kTile;
      for (int q = 0; q < kTile; ++q) row[q] = q < hidden ? -kInfinity : masked ? row[q] : 0.0f;
    }
    return true;
  }

  bool read_mask() {
    // Models hide a key by adding the lowest float. It then has no weight, unless all keys are
    // hidden.
    bool seen = true;
    for (int64_t q = 0; q < query_count; ++q) seen &= largest[q] > -1e20f;
    const float floor = seen ? -1e30f : -kInfinity;

    const int64_t rows = job.mask.row_stride ? query_count : 1;
    const Rows mask(job.mask, batch, head);
    mask.read(first_query, rows, first_key, key_count, scores_t, kTile);
    int32_t live[kTile] = {}, used[kTile] = {};
    for (int64_t row = 0; row < rows; ++row) {
      const float* line = scores_t + row * kTile;
      for (int i = 0; i < kTile; ++i) live[i] |= !(line[i] <= floor), used[i] |= line[i] != 0.0f;
    }
    while (key_count && !live[key_count - 1]) --key_count;
    if (std::none_of(used, used + key_count, [](int32_t flag) { return flag; })) return false;
    if (job.mask.row_stride) {
      std::fill(scores_t + rows * kTile, scores_t + columns * kTile, 0.0f);
      transpose(scores_t, kTile, columns, key_count, bias_t, kTile);
    } else {
      for (int64_t key = 0; key < key_count; ++key)
        fill(bias_t + key * kTile, kTile, scores_t[key]);
    }
    return true;
  }

  alignas(64) int32_t words[kTile / kNoiseQueries][kTile];
};
