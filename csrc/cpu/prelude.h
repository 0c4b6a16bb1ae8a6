// Everything that the .inl files use, and the macros that switch an instruction set on.
//
// Include this before LBD_TARGET_BEGIN. The linker keeps one copy of each inline function, so
// a std::vector method compiled for AVX-512 could end up serving a processor without it.
// bernoulli.h is the exception, and comes after: it is always inlined, and takes vectors.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "../common/activations.h"
#include "../common/half.h"
#include "../common/philox.h"
#include "keep_prob.h"
#include "kernels.h"

#if defined(__x86_64__) && defined(__GNUC__)
#define LBD_X86 1
#endif

#define LBD_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define LBD_TARGET_BEGIN(isa) \
  LBD_PRAGMA(clang attribute push(__attribute__((target(isa))), apply_to = function))
#define LBD_TARGET_END LBD_PRAGMA(clang attribute pop)
#else
#define LBD_TARGET_BEGIN(isa) LBD_PRAGMA(GCC push_options) LBD_PRAGMA(GCC target(isa))
#define LBD_TARGET_END LBD_PRAGMA(GCC pop_options)
#endif

#if defined(__GNUC__)
#define LBD_PREFETCH(address) __builtin_prefetch(address)
#define LBD_UNROLL LBD_PRAGMA(GCC unroll 16)
#define LBD_UNROLL_4 LBD_PRAGMA(GCC unroll 4)
#define LBD_NOINLINE __attribute__((noinline))
#else
#define LBD_PREFETCH(address)
#define LBD_UNROLL
#define LBD_UNROLL_4
#define LBD_NOINLINE
#endif
