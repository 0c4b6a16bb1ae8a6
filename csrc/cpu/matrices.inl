// Small float32 matrices in scratch memory: products and transposes, in whole vectors.

LBD_INLINE int64_t whole_vectors(int64_t n) { return (n + kWidth - 1) / kWidth * kWidth; }

// It starts as zeros, on a cache line.
class Scratch {
 public:
  explicit Scratch(int64_t count) : lines_((count + 15) / 16) {}
  operator float*() { return reinterpret_cast<float*>(lines_.data()); }

 private:
  std::vector<CacheLine> lines_;
};

// c = a b, or c + a b. An element of a is broadcast, so it may lie in any order. The rows of b and
// c are whole vectors.
struct Product {
  const float* a;
  int64_t a_row, a_step;  // Its strides.
  const float* b;
  int64_t b_row;
  float* c;
  int64_t c_row;
  int64_t rows, depth, columns;
  bool add;
};

// The tile of c that stays in registers: 32 of them with AVX-512, and otherwise 16.
constexpr int kTileVectors = kWidth == 16 ? 4 : 2;
constexpr int tile_rows(int vectors) { return vectors < kTileVectors ? 8 : kWidth >= 8 ? 6 : 4; }

// kStride is a_row where that is known, which saves a register for each row. Otherwise it is 0.
template <int kStride, int kVectors, int kRows>
LBD_NOINLINE void multiply_rows(const Product& p, int64_t row, int64_t column) {
  const int64_t a_row = kStride ? kStride : p.a_row, a_step = kStride == 1 ? p.a_step : 1;
  const int64_t b_row = p.b_row, c_row = p.c_row, depth = p.depth;
  for (; row + kRows <= p.rows; row += kRows) {
    const float *a = p.a + row * a_row, *b = p.b + column;
    float* c = p.c + row * c_row + column;
    Floats sums[kRows][kVectors];
    LBD_UNROLL
    for (int i = 0; i < kRows; ++i) {
      LBD_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        sums[i][j] = p.add ? load<Floats>(c + i * c_row + j * kWidth) : Floats{};
      }
    }
    int64_t left = depth;
    do {
      Floats line[kVectors];
      LBD_UNROLL
      for (int j = 0; j < kVectors; ++j) line[j] = load<Floats>(b + j * kWidth);
      LBD_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Floats factor = splat(a[i * a_row]);
        LBD_UNROLL
        for (int j = 0; j < kVectors; ++j) sums[i][j] += factor * line[j];
      }
      a += a_step, b += b_row;
    } while (--left);
    LBD_UNROLL
    for (int i = 0; i < kRows; ++i) {
      LBD_UNROLL
      for (int j = 0; j < kVectors; ++j) store(c + i * c_row + j * kWidth, sums[i][j]);
    }
  }
  if constexpr (kRows > 1) {
    if (row < p.rows) multiply_rows<kStride, kVectors, (kRows > 4 ? 4 : kRows / 2)>(p, row, column);
  }
}

template <int kStride, int kVectors = kTileVectors>
void multiply(const Product& p, int64_t column = 0) {
  for (; column + kVectors * kWidth <= p.columns; column += kVectors * kWidth) {
    multiply_rows<kStride, kVectors, tile_rows(kVectors)>(p, 0, column);
  }
  if constexpr (kVectors > 1) multiply<kStride, kVectors - 1>(p, column);
}

#ifdef __GNUC__
typedef int32_t Integers __attribute__((vector_size(sizeof(Floats))));

// Takes turns between the lanes of a and b, from lane kFirst of each.
template <int kFirst, int... kLane>
LBD_INLINE Floats interleave(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kWidth)...);
#else
  return __builtin_shuffle(a, b, Integers{(kFirst + kLane / 2 + kLane % 2 * kWidth)...});
#endif
}
#else
using Integers = int32_t;

template <int kFirst, class Lanes>
LBD_INLINE Floats interleave(Floats a, Floats, Lanes) {
  return a;
}
#endif

// to = factor * from^T. Both sizes of `from` are rounded up to whole vectors.
inline void transpose(const float* from, int64_t from_row, int64_t rows, int64_t columns, float* to,
                      int64_t to_row, float factor = 1.0f) {
  constexpr auto kLanes = std::make_integer_sequence<int, kWidth>();
  for (int64_t row = 0; row < rows; row += kWidth) {
    for (int64_t column = 0; column < columns; column += kWidth) {
      Floats square[kWidth], next[kWidth];
      LBD_UNROLL
      for (int i = 0; i < kWidth; ++i)
        square[i] = load<Floats>(from + (row + i) * from_row + column);
      LBD_UNROLL
      for (int round = 1; round < kWidth; round *= 2) {
        LBD_UNROLL
        for (int i = 0; i < kWidth / 2; ++i) {
          next[2 * i] = interleave<0>(square[i], square[i + kWidth / 2], kLanes);
          next[2 * i + 1] = interleave<kWidth / 2>(square[i], square[i + kWidth / 2], kLanes);
        }
        LBD_UNROLL
        for (int i = 0; i < kWidth; ++i) square[i] = next[i];
      }
      LBD_UNROLL
      for (int i = 0; i < kWidth; ++i) store(to + (column + i) * to_row + row, factor * square[i]);
    }
  }
}
