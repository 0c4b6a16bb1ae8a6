// The meaning of what a launch returns.
#include "launch.h"

LBD_EXPORT const char* describe_error(int code) { return cudaGetErrorString(cudaError_t(code)); }
