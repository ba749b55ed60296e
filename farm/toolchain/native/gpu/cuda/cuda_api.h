// The part of CUDA's driver API that the plug-in uses, so that building it needs no toolkit. The tests
// compile this after NVIDIA's cuda.h, which checks each declaration.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#ifndef CUDA_VERSION
typedef int CUdevice;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st* CUcontext;
typedef struct CUmod_st* CUmodule;
typedef struct CUfunc_st* CUfunction;
typedef struct CUstream_st* CUstream;
typedef struct CUgraph_st* CUgraph;
typedef struct CUgraphExec_st* CUgraphExec;

typedef enum {
  CUDA_SUCCESS = 0,
  CUDA_ERROR_OUT_OF_MEMORY = 2,
  CUDA_ERROR_ILLEGAL_ADDRESS = 700,
  CUDA_ERROR_LAUNCH_TIMEOUT = 702,
  CUDA_ERROR_HARDWARE_STACK_ERROR = 714,
  CUDA_ERROR_LAUNCH_FAILED = 719,
} CUresult;

typedef enum {
  CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 1,
  CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK = 8,
  CU_DEVICE_ATTRIBUTE_WARP_SIZE = 10,
  CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
  CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,
} CUdevice_attribute;

typedef enum {
  CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
} CUfunction_attribute;

typedef enum {
  CU_STREAM_NON_BLOCKING = 1,
} CUstream_flags;

typedef enum {
  CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1,
} CUstreamCaptureMode;
#endif

// Without _v2, the driver's symbols of these names are those of CUDA 3.1, with 32-bit sizes.
CUresult cuDeviceTotalMem_v2(size_t* bytes, CUdevice);
CUresult cuMemAlloc_v2(CUdeviceptr* buffer, size_t size);
CUresult cuMemFree_v2(CUdeviceptr buffer);
CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void* from, size_t size);
CUresult cuMemcpyDtoH_v2(void* to, CUdeviceptr from, size_t size);
CUresult cuMemcpyDtoD_v2(CUdeviceptr to, CUdeviceptr from, size_t size);

CUresult cuInit(unsigned flags);
CUresult cuGetErrorName(CUresult, const char** name);
CUresult cuGetErrorString(CUresult, const char** text);
CUresult cuDriverGetVersion(int* version);
CUresult cuDeviceGetCount(int* count);
CUresult cuDeviceGet(CUdevice* device, int index);
CUresult cuDeviceGetName(char* name, int room, CUdevice);
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice);
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice);
CUresult cuCtxSetCurrent(CUcontext);
CUresult cuCtxSynchronize(void);
CUresult cuModuleLoadData(CUmodule* module, const void* image);
CUresult cuModuleUnload(CUmodule);
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name);
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int value);
CUresult cuLaunchKernel(CUfunction, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
                        unsigned threads_x, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                        CUstream, void** arguments, void** extra);

CUresult cuStreamCreate(CUstream* stream, unsigned flags);
CUresult cuStreamDestroy_v2(CUstream);
CUresult cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode);
CUresult cuStreamEndCapture(CUstream, CUgraph* graph);
CUresult cuGraphInstantiateWithFlags(CUgraphExec* ready, CUgraph, unsigned long long flags);
CUresult cuGraphDestroy(CUgraph);
CUresult cuGraphLaunch(CUgraphExec, CUstream);
CUresult cuGraphExecDestroy(CUgraphExec);

// Drivers before CUDA 11.4 lack some of these.
#define CUDA_GRAPH_FUNCTIONS(X)  \
  X(cuStreamCreate)              \
  X(cuStreamDestroy_v2)          \
  X(cuStreamBeginCapture_v2)     \
  X(cuStreamEndCapture)          \
  X(cuGraphInstantiateWithFlags) \
  X(cuGraphDestroy)              \
  X(cuGraphLaunch)               \
  X(cuGraphExecDestroy)

#define CUDA_FUNCTIONS(X)     \
  X(cuDeviceTotalMem_v2)      \
  X(cuMemAlloc_v2)            \
  X(cuMemFree_v2)             \
  X(cuMemcpyHtoD_v2)          \
  X(cuMemcpyDtoH_v2)          \
  X(cuMemcpyDtoD_v2)          \
  X(cuInit)                   \
  X(cuGetErrorName)           \
  X(cuGetErrorString)         \
  X(cuDriverGetVersion)       \
  X(cuDeviceGetCount)         \
  X(cuDeviceGet)              \
  X(cuDeviceGetName)          \
  X(cuDeviceGetAttribute)     \
  X(cuDevicePrimaryCtxRetain) \
  X(cuCtxSetCurrent)          \
  X(cuCtxSynchronize)         \
  X(cuModuleLoadData)         \
  X(cuModuleUnload)           \
  X(cuModuleGetFunction)      \
  X(cuFuncSetAttribute)       \
  X(cuLaunchKernel)

typedef struct {
#define MEMBER(name) __typeof__(name)* name;
  CUDA_FUNCTIONS(MEMBER)
  CUDA_GRAPH_FUNCTIONS(MEMBER)
#undef MEMBER
  bool has_graphs;
  CUdevice device;
  CUresult last_status;
} Cuda;

extern Cuda cuda;

// Points `cuda` at the functions of that library.
bool cuda_load(const char* library);

// Whether `call` succeeded; if not, the error names the call and the status.
bool cuda_check(const char* call, CUresult status);

#define CUDA_CALL(function, ...) cuda_check(#function, cuda.function(__VA_ARGS__))
