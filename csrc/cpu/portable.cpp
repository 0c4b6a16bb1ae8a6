// The sweeps in plain C++, for any processor.
#include "../common/bernoulli.h"
#include "prelude.h"

namespace lbd::cpu::portable {

constexpr int kBatch = kPieces * kDrawsPerCounter;

#ifdef __GNUC__
typedef float Floats __attribute__((vector_size(16)));

LBD_INLINE Floats load_draws(const uint16_t* bits) {
  typedef int32_t Integers __attribute__((vector_size(16)));
  return __builtin_convertvector(Integers{bits[0], bits[1], bits[2], bits[3]}, Floats);
}
#else
using Floats = float;

LBD_INLINE Floats load_draws(const uint16_t* bits) { return *bits; }
#endif

// Writes the kBatch draws that start at `counter`, and calls meanwhile() for each piece.
template <class Meanwhile>
LBD_INLINE void draw_batch(uint64_t counter, uint64_t key, uint16_t* bits, Meanwhile meanwhile) {
  for (int piece = 0; piece < kPieces; ++piece) {
    const PhiloxWords c = philox(counter + piece, key);
    for (const uint32_t word : {c.w0, c.w1, c.w2, c.w3}) {
      *bits++ = uint16_t(word);
      *bits++ = uint16_t(word >> 16);
    }
    meanwhile(piece);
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
  static const Kernels kernels{"portable", portable::kSweeps};
  return &kernels;
}
