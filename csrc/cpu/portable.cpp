// The sweeps in plain C++, for any processor.
#include "prelude.h"

namespace lbd::cpu::portable {

constexpr int kBatch = 128;

// Writes the kBatch draws that start at `counter`.
inline void draw_batch(uint64_t counter, uint64_t key, uint16_t* bits) {
  for (int i = 0; i < kBatch / kDrawsPerCounter; ++i) {
    const PhiloxWords c = philox(counter + i, key);
    for (const uint32_t word : {c.w0, c.w1, c.w2, c.w3}) {
      *bits++ = uint16_t(word);
      *bits++ = uint16_t(word >> 16);
    }
  }
}

inline void widen_float16(const uint16_t* in, float* out, int n) {
  for (int i = 0; i < n; ++i) out[i] = from_float16(in[i]);
}

inline void narrow_float16(const float* in, uint16_t* out, int n) {
  for (int i = 0; i < n; ++i) out[i] = to_float16(in[i]);
}

#include "sweeps.inl"

}  // namespace lbd::cpu::portable

const lbd::cpu::Kernels* lbd::cpu::portable_kernels() {
  static const Kernels kernels{"portable", portable::forward, portable::backward};
  return &kernels;
}
