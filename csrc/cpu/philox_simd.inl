// Philox on a vector type that the including file describes as `Simd`.

// Writes the kBatch draws that start at `counter`, which is a multiple of kBatch / 8.
// Calls meanwhile(0) to meanwhile(kPieces - 1) between its rounds.
template <class Meanwhile>
LBD_INLINE void draw_batch(uint64_t counter, uint64_t key, uint16_t* bits, Meanwhile meanwhile) {
  using Vector = Simd::Vector;
  // Independent chains hide the latency of the multiply.
  constexpr int kChains = kBatch / kDrawsPerCounter / Simd::kLanes;
  const Vector multiplier0 = Simd::fill(kPhiloxMultiplier0);
  const Vector multiplier1 = Simd::fill(kPhiloxMultiplier1);

  Vector w0[kChains], w1[kChains], w2[kChains], w3[kChains];
  LBD_UNROLL
  for (int i = 0; i < kChains; ++i) {
    w0[i] = Simd::counters(uint32_t(counter) + i * Simd::kLanes);
    w1[i] = Simd::fill(uint32_t(counter >> 32));
    w2[i] = w3[i] = Simd::fill(0);
  }
  LBD_UNROLL
  for (uint32_t round = 0; round < kPhiloxRounds; ++round) {
    const Vector key0 = Simd::fill(uint32_t(key) + round * kPhiloxKeyStep0);
    const Vector key1 = Simd::fill(uint32_t(key >> 32) + round * kPhiloxKeyStep1);
    LBD_UNROLL
    for (int i = 0; i < kChains; ++i) {
      const Simd::Product product0 = Simd::multiply(w0[i], multiplier0);
      const Simd::Product product1 = Simd::multiply(w2[i], multiplier1);
      w0[i] = Simd::xor3(Simd::high(product1), w1[i], key0);
      w2[i] = Simd::xor3(Simd::high(product0), w3[i], key1);
      w1[i] = Simd::low(product1, round == kPhiloxRounds - 1);
      w3[i] = Simd::low(product0, round == kPhiloxRounds - 1);
    }
    if (round < kPieces) meanwhile(round);
  }
  LBD_UNROLL
  for (int i = 0; i < kChains; ++i) {
    Simd::store(w0[i], w1[i], w2[i], w3[i], bits + i * Simd::kLanes * kDrawsPerCounter);
  }
}
