// Filling and summing a run of floats. Runs are often short, 49 for a 7 x 7 image, where the
// compiler's scalar remainder loop would take most of the time. These work in whole vectors, and
// so touch up to kOvershoot floats past the end of the run.

constexpr int kOvershoot = 16;

#ifdef __GNUC__
typedef float Eight __attribute__((vector_size(32)));
typedef int32_t Masks __attribute__((vector_size(32)));

LBD_INLINE void fill(float* out, int n, float value) {
  const Eight values = {value, value, value, value, value, value, value, value};
  for (int i = 0; i < n; i += 16) {
    std::memcpy(out + i, &values, sizeof values);
    std::memcpy(out + i + 8, &values, sizeof values);
  }
}

LBD_INLINE float sum(const float* terms, int n) {
  static constexpr int32_t kWindow[32] = {-1, -1, -1, -1, -1, -1, -1, -1,
                                          -1, -1, -1, -1, -1, -1, -1, -1};
  const int whole = n & ~15;
  Eight sums[2];
  for (int half = 0; half < 2; ++half) {
    Masks rest, wanted;
    std::memcpy(&rest, terms + whole + 8 * half, sizeof rest);
    std::memcpy(&wanted, kWindow + 16 - (n & 15) + 8 * half, sizeof wanted);
    sums[half] = Eight(rest & wanted);
  }
  for (int i = 0; i < whole; i += 16) {
    for (int half = 0; half < 2; ++half) {
      Eight next;
      std::memcpy(&next, terms + i + 8 * half, sizeof next);
      sums[half] += next;
    }
  }
  const Eight a = sums[0] + sums[1];
  return ((a[0] + a[4]) + (a[2] + a[6])) + ((a[1] + a[5]) + (a[3] + a[7]));
}
#else
LBD_INLINE void fill(float* out, int n, float value) {
  for (int i = 0; i < n; ++i) out[i] = value;
}

LBD_INLINE float sum(const float* terms, int n) {
  float total = 0.0f;
  for (int i = 0; i < n; ++i) total += terms[i];
  return total;
}
#endif
