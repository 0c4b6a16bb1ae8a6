// A CUDA driver that counts launches and does nothing else. It has what Triton's launcher calls.
#include <stdint.h>

int64_t launches;

int cuLaunchKernelEx(void) { return ++launches, 0; }

int cuPointerGetAttribute(uint64_t* value, int attribute, uint64_t address) {
  return *value = address, 0;
}

int cuCtxGetCurrent(void** context) { return *context = &launches, 0; }
int cuCtxGetDevice(int* device) { return *device = 0, 0; }
int cuDeviceGet(int* device) { return *device = 0, 0; }
int cuModuleLoadData(void** module) { return *module = &launches, 0; }
int cuModuleGetFunction(void** function) { return *function = &launches, 0; }

// Large enough for every limit that Triton checks.
int cuDeviceGetAttribute(int* value) { return *value = 49152, 0; }
int cuFuncGetAttribute(int* value) { return *value = 1024, 0; }

#define UNUSED(name) \
  int name(void) { return 0; }

UNUSED(cuCtxGetLimit)
UNUSED(cuCtxSetCurrent)
UNUSED(cuCtxSetLimit)
UNUSED(cuDevicePrimaryCtxRetain)
UNUSED(cuDriverGetVersion)
UNUSED(cuFuncSetAttribute)
UNUSED(cuFuncSetCacheConfig)
UNUSED(cuGetErrorString)
UNUSED(cuModuleUnload)
UNUSED(cuStreamIsCapturing)
