// The part of OpenCL 1.2 that the plug-in uses, so that building it needs no SDK. The tests compile
// this after Khronos's CL/cl.h, which checks each declaration.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifndef CL_VERSION_1_2
typedef int32_t cl_int;
typedef uint32_t cl_uint;
typedef uint64_t cl_ulong;
typedef struct _cl_platform_id* cl_platform_id;
typedef struct _cl_device_id* cl_device_id;
typedef struct _cl_context* cl_context;
typedef struct _cl_command_queue* cl_command_queue;
typedef struct _cl_mem* cl_mem;
typedef struct _cl_program* cl_program;
typedef struct _cl_kernel* cl_kernel;
typedef struct _cl_event* cl_event;

enum {
  CL_SUCCESS = 0,
  CL_MEM_OBJECT_ALLOCATION_FAILURE = -4,
  CL_OUT_OF_HOST_MEMORY = -6,
  CL_TRUE = 1,
  CL_MEM_READ_WRITE = 1,
  CL_DEVICE_TYPE_CPU = 2,
  CL_DEVICE_TYPE_GPU = 4,
  CL_DEVICE_TYPE = 0x1000,
  CL_DEVICE_MAX_COMPUTE_UNITS = 0x1002,
  CL_DEVICE_MAX_WORK_GROUP_SIZE = 0x1004,
  CL_DEVICE_MAX_MEM_ALLOC_SIZE = 0x1010,
  CL_DEVICE_GLOBAL_MEM_SIZE = 0x101F,
  CL_DEVICE_LOCAL_MEM_SIZE = 0x1023,
  CL_DEVICE_NAME = 0x102B,
  CL_DEVICE_VENDOR = 0x102C,
  CL_DRIVER_VERSION = 0x102D,
  CL_DEVICE_VERSION = 0x102F,
  CL_DEVICE_EXTENSIONS = 0x1030,
  CL_CONTEXT_PLATFORM = 0x1084,
  CL_PROGRAM_BINARY_SIZES = 0x1165,
  CL_PROGRAM_BINARIES = 0x1166,
  CL_PROGRAM_BUILD_LOG = 0x1183,
  CL_KERNEL_WORK_GROUP_SIZE = 0x11B0,
  CL_EVENT_COMMAND_EXECUTION_STATUS = 0x11D3,
};
#endif

cl_int clGetPlatformIDs(cl_uint room, cl_platform_id* platforms, cl_uint* count);
cl_int clGetDeviceIDs(cl_platform_id, cl_ulong types, cl_uint room, cl_device_id* devices, cl_uint* count);
cl_int clGetDeviceInfo(cl_device_id, cl_uint what, size_t room, void* value, size_t* size);
cl_context clCreateContext(const intptr_t* properties, cl_uint count, const cl_device_id* devices,
                           void (*notify)(const char*, const void*, size_t, void*), void* user,
                           cl_int* status);
cl_command_queue clCreateCommandQueue(cl_context, cl_device_id, cl_ulong properties, cl_int* status);
cl_mem clCreateBuffer(cl_context, cl_ulong flags, size_t size, void* host, cl_int* status);
cl_int clReleaseMemObject(cl_mem);
cl_int clEnqueueWriteBuffer(cl_command_queue, cl_mem, cl_uint blocking, size_t offset, size_t size,
                            const void* host, cl_uint waits, const cl_event* wait_for, cl_event* done);
cl_int clEnqueueReadBuffer(cl_command_queue, cl_mem, cl_uint blocking, size_t offset, size_t size,
                           void* host, cl_uint waits, const cl_event* wait_for, cl_event* done);
cl_int clEnqueueCopyBuffer(cl_command_queue, cl_mem from, cl_mem to, size_t from_offset, size_t to_offset,
                           size_t size, cl_uint waits, const cl_event* wait_for, cl_event* done);
cl_program clCreateProgramWithSource(cl_context, cl_uint count, const char** sources, const size_t* sizes,
                                     cl_int* status);
cl_int clBuildProgram(cl_program, cl_uint count, const cl_device_id* devices, const char* options,
                      void (*notify)(cl_program, void*), void* user);
cl_int clGetProgramBuildInfo(cl_program, cl_device_id, cl_uint what, size_t room, void* value, size_t* size);
cl_int clReleaseProgram(cl_program);
cl_kernel clCreateKernel(cl_program, const char* name, cl_int* status);
cl_int clGetKernelWorkGroupInfo(cl_kernel, cl_device_id, cl_uint what, size_t room, void* value,
                                size_t* size);
cl_int clSetKernelArg(cl_kernel, cl_uint index, size_t size, const void* value);
cl_int clEnqueueNDRangeKernel(cl_command_queue, cl_kernel, cl_uint dimensions, const size_t* offset,
                              const size_t* global, const size_t* local, cl_uint waits,
                              const cl_event* wait_for, cl_event* done);
cl_int clReleaseKernel(cl_kernel);
cl_program clCreateProgramWithBinary(cl_context, cl_uint count, const cl_device_id* devices,
                                     const size_t* sizes, const unsigned char** binaries, cl_int* accepted,
                                     cl_int* status);
cl_int clGetProgramInfo(cl_program, cl_uint what, size_t room, void* value, size_t* size);
cl_int clGetEventInfo(cl_event, cl_uint what, size_t room, void* value, size_t* size);
cl_int clReleaseEvent(cl_event);
cl_int clFlush(cl_command_queue);
cl_int clFinish(cl_command_queue);

#define OPENCL_FUNCTIONS(X)    \
  X(clGetPlatformIDs)          \
  X(clGetDeviceIDs)            \
  X(clGetDeviceInfo)           \
  X(clCreateContext)           \
  X(clCreateCommandQueue)      \
  X(clCreateBuffer)            \
  X(clReleaseMemObject)        \
  X(clEnqueueWriteBuffer)      \
  X(clEnqueueReadBuffer)       \
  X(clEnqueueCopyBuffer)       \
  X(clCreateProgramWithSource) \
  X(clBuildProgram)            \
  X(clGetProgramBuildInfo)     \
  X(clReleaseProgram)          \
  X(clCreateKernel)            \
  X(clGetKernelWorkGroupInfo)  \
  X(clSetKernelArg)            \
  X(clEnqueueNDRangeKernel)    \
  X(clReleaseKernel)           \
  X(clCreateProgramWithBinary) \
  X(clGetProgramInfo)          \
  X(clGetEventInfo)            \
  X(clReleaseEvent)            \
  X(clFlush)                   \
  X(clFinish)

typedef struct {
#define MEMBER(name) __typeof__(name)* name;
  OPENCL_FUNCTIONS(MEMBER)
#undef MEMBER
  cl_platform_id platform;
  cl_device_id device;
  cl_int last_status;
} OpenCl;

extern OpenCl cl;

// Points `cl` at the functions of that library.
bool opencl_load(const char* library);

// Whether `call` succeeded; if not, the error names the call and the status.
bool opencl_check(const char* call, cl_int status);

#define OPENCL_CALL(function, ...) opencl_check(#function, cl.function(__VA_ARGS__))
