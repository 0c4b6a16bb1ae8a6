// Qualifiers that let one header serve host and device code.
#pragma once

#if defined(__CUDACC__)
#define LBD_INLINE __host__ __device__ __forceinline__
#elif defined(__GNUC__)
#define LBD_INLINE inline __attribute__((always_inline))
#else
#define LBD_INLINE inline
#endif
