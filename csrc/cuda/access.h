// A thread's reads and writes. It works on a few neighbouring elements, its lanes, in float32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "launch.h"

namespace lbd::gpu {

// As the kernels' names spell them.
using float32 = float;
using bfloat16 = __nv_bfloat16;
using float16 = __half;

// One Philox call, and 128 bits of a 16-bit dtype.
constexpr int kGroup = 8;

#define LBD_EACH_LANE(lane, count) _Pragma("unroll") for (int lane = 0; lane < count; ++lane)

template <int kCount = kGroup>
struct Lanes {
  LBD_DEVICE float& operator[](int lane) { return values[lane]; }
  LBD_DEVICE float operator[](int lane) const { return values[lane]; }
  float values[kCount];
};

LBD_DEVICE float widen(float32 value) { return value; }
LBD_DEVICE float widen(bfloat16 value) { return __bfloat162float(value); }
LBD_DEVICE float widen(float16 value) { return __half2float(value); }
LBD_DEVICE void narrow(float value, float32* to) { *to = value; }
LBD_DEVICE void narrow(float value, bfloat16* to) { *to = __float2bfloat16_rn(value); }
LBD_DEVICE void narrow(float value, float16* to) { *to = __float2half_rn(value); }

// Between 32 bits of a tensor and the one or two lanes that they hold.
LBD_DEVICE void unpack(uint32_t word, float32, float* lanes) { lanes[0] = __uint_as_float(word); }
LBD_DEVICE void unpack(uint32_t word, bfloat16, float* lanes) {
  lanes[0] = __uint_as_float(word << 16);
  lanes[1] = __uint_as_float(word & 0xFFFF0000u);
}
LBD_DEVICE void unpack(uint32_t word, float16, float* lanes) {
  lanes[0] = widen(__ushort_as_half(uint16_t(word)));
  lanes[1] = widen(__ushort_as_half(uint16_t(word >> 16)));
}
template <class Pair>
LBD_DEVICE uint32_t word_of(Pair pair) {
  uint32_t word;
  memcpy(&word, &pair, sizeof word);
  return word;
}
LBD_DEVICE uint32_t pack(const float* lanes, float32) { return __float_as_uint(lanes[0]); }
LBD_DEVICE uint32_t pack(const float* lanes, bfloat16) {
  return word_of(__floats2bfloat162_rn(lanes[0], lanes[1]));
}
LBD_DEVICE uint32_t pack(const float* lanes, float16) {
  return word_of(__floats2half2_rn(lanes[0], lanes[1]));
}

// nvcc may split an assignment into four stores.
LBD_DEVICE void store_whole(uint4* to, uint4 quad) {
#ifdef __CUDA_ARCH__
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
               "r"(quad.x), "r"(quad.y), "r"(quad.z), "r"(quad.w)
               : "memory");
#else
  *to = quad;
#endif
}

// A whole group, 128 bits at a time. It must start on a multiple of 16 bytes.
struct Wide {
  static constexpr int kCount = kGroup;

  template <class T>
  LBD_DEVICE Lanes<> load(const void* data) const {
    constexpr int kEach = 4 / sizeof(T);
    const uint4* from = reinterpret_cast<const uint4*>(static_cast<const T*>(data) + position);
    Lanes<> lanes;
    LBD_EACH_LANE(i, 2 / kEach) {
      const uint4 quad = from[i];
      const uint32_t words[] = {quad.x, quad.y, quad.z, quad.w};
      LBD_EACH_LANE(j, 4) unpack(words[j], T(), &lanes[(4 * i + j) * kEach]);
    }
    return lanes;
  }

  template <class T>
  LBD_DEVICE void store(void* data, const Lanes<>& lanes) const {
    constexpr int kEach = 4 / sizeof(T);
    uint4* to = reinterpret_cast<uint4*>(static_cast<T*>(data) + position);
    LBD_EACH_LANE(i, 2 / kEach) {
      uint32_t words[4];
      LBD_EACH_LANE(j, 4) words[j] = pack(&lanes.values[(4 * i + j) * kEach], T());
      store_whole(to + i, make_uint4(words[0], words[1], words[2], words[3]));
    }
  }

  int64_t position;
};

// Lanes at any address and `stride` apart, one at a time. Those from `left` elements on read
// as zero, and are not written. An int spares the arithmetic that 64 bits take.
template <int kLanes, class Distance = int>
struct Narrow {
  static constexpr int kCount = kLanes;
  LBD_DEVICE bool has(int lane) const { return lane == 0 || lane * stride < left; }

  template <class T>
  LBD_DEVICE Lanes<kCount> load(const void* data) const {
    const T* from = static_cast<const T*>(data) + position;
    Lanes<kCount> lanes;
    LBD_EACH_LANE(lane, kCount) lanes[lane] = has(lane) ? widen(from[lane * stride]) : 0.0f;
    return lanes;
  }

  template <class T>
  LBD_DEVICE void store(void* data, const Lanes<kCount>& lanes) const {
    T* to = static_cast<T*>(data) + position;
    LBD_EACH_LANE(lane, kCount) if (has(lane)) narrow(lanes[lane], to + lane * stride);
  }

  int64_t position;
  Distance left, stride = 1;
};

// The elements of a sweep, and how many of the first it may reach by Wide: a multiple of kGroup,
// which is 0 if any tensor is not aligned.
struct Extent {
  int64_t numel, wide;
};

// The group at `position`, which is within the extent: by Wide if it can be.
struct Group {
  static constexpr int kCount = kGroup;
  LBD_DEVICE bool wide() const { return position < extent.wide; }
  LBD_DEVICE Narrow<kGroup> narrowly() const {
    return {position, int(least(extent.numel - position, kGroup))};
  }

  template <class T>
  LBD_DEVICE Lanes<> load(const void* data) const {
    if (wide()) return Wide{position}.load<T>(data);
    return narrowly().load<T>(data);
  }

  template <class T>
  LBD_DEVICE void store(void* data, const Lanes<>& lanes) const {
    if (wide()) return Wide{position}.store<T>(data, lanes);
    narrowly().store<T>(data, lanes);
  }

  Extent extent;
  int64_t position;
};

}  // namespace lbd::gpu
