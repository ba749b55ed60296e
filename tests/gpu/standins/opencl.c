// Stands in for libOpenCL or libmali: a platform with a CPU, one with nothing, and one for each of
// STANDIN_GPUS GPUs. It is compiled against Khronos's header.
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <stdbool.h>
#include <stdint.h>

#include "record.h"

enum { CPU_PLATFORM = 1, EMPTY_PLATFORM = 2, FIRST_GPU_PLATFORM = 3, NAME_BYTES = 64 };
enum { WORK_GROUP = 384, KERNEL_WORK_GROUP = 128, LOCAL_BYTES = 32768, UNITS = 4 };

static char anything;
static bool has_kernel;

static cl_int called(const char* function) {
  record("%s\n", function);
  return planned_status(function);
}

static void* created(const char* function, cl_int* status) {
  *status = called(function);
  return *status == CL_SUCCESS ? &anything : NULL;
}

static cl_int answer(const void* value, size_t size, size_t room, void* to, size_t* needed) {
  if (needed != NULL) {
    *needed = size;
  }
  if (to != NULL && room < size) {
    return CL_INVALID_VALUE;
  }
  if (to != NULL) {
    memcpy(to, value, size);
  }
  return CL_SUCCESS;
}

#define NUMBER(type, value) answer(&(type){value}, sizeof(type), room, to, size)
#define TEXT(value) answer(value, strlen(value) + 1, room, to, size)

cl_int clGetPlatformIDs(cl_uint room, cl_platform_id* platforms, cl_uint* count) {
  printf("arm_release_ver of this libmali is 'g6p0-01eac0', rk_so_ver is '7'.");
  *count = EMPTY_PLATFORM + (cl_uint)atoi(setting("STANDIN_GPUS", "1"));
  for (uintptr_t i = 0; i < *count && i < room; i++) {
    platforms[i] = (cl_platform_id)(i + 1);
  }
  return called(__func__);
}

// A platform's one device has the same number.
cl_int clGetDeviceIDs(cl_platform_id platform, cl_device_type types, cl_uint room, cl_device_id* devices,
                      cl_uint* count) {
  uintptr_t number = (uintptr_t)platform;
  cl_device_type has = number == CPU_PLATFORM ? CL_DEVICE_TYPE_CPU : CL_DEVICE_TYPE_GPU;
  bool hidden = getenv("STANDIN_MESA") != NULL && strcmp(setting("RUSTICL_ENABLE", ""), "panfrost") != 0;
  if (number == EMPTY_PLATFORM || (hidden && has == CL_DEVICE_TYPE_GPU) || (types & has) == 0) {
    return CL_DEVICE_NOT_FOUND;
  }
  devices[0] = (cl_device_id)number;
  *count = 1;
  return called(__func__);
}

cl_int clGetDeviceInfo(cl_device_id device, cl_device_info what, size_t room, void* to, size_t* size) {
  if (planned_status(__func__) != CL_SUCCESS) {
    return planned_status(__func__);
  }
  int gpu = (int)(uintptr_t)device - FIRST_GPU_PLATFORM;
  char name[NAME_BYTES] = "stand-in CPU";
  if (gpu >= 0) {
    snprintf(name, sizeof name, "Mali-LODX r%dp0", gpu);
  }
  switch (what) {
    case CL_DEVICE_NAME: return TEXT(name);
    case CL_DEVICE_VENDOR: return TEXT("ARM");
    case CL_DEVICE_VERSION: return TEXT("OpenCL 2.1");
    case CL_DRIVER_VERSION: return TEXT(setting("STANDIN_DRIVER", "2.1"));
    case CL_DEVICE_EXTENSIONS: return TEXT("cl_khr_icd cl_khr_fp16");
    case CL_DEVICE_TYPE: return NUMBER(cl_device_type, gpu >= 0 ? CL_DEVICE_TYPE_GPU : CL_DEVICE_TYPE_CPU);
    case CL_DEVICE_GLOBAL_MEM_SIZE: return NUMBER(cl_ulong, memory_bytes());
    case CL_DEVICE_MAX_MEM_ALLOC_SIZE: return NUMBER(cl_ulong, memory_bytes() / 2);
    case CL_DEVICE_LOCAL_MEM_SIZE: return NUMBER(cl_ulong, LOCAL_BYTES);
    case CL_DEVICE_MAX_WORK_GROUP_SIZE: return NUMBER(size_t, WORK_GROUP);
    case CL_DEVICE_MAX_COMPUTE_UNITS: return NUMBER(cl_uint, UNITS);
    default: return CL_INVALID_VALUE;
  }
}

cl_context clCreateContext(const cl_context_properties* properties, cl_uint count,
                           const cl_device_id* devices,
                           void (*notify)(const char*, const void*, size_t, void*), void* user,
                           cl_int* status) {
  if (properties[0] != CL_CONTEXT_PLATFORM || properties[1] != (intptr_t)devices[0]) {
    *status = CL_INVALID_PLATFORM;
    return NULL;
  }
  return created(__func__, status);
}

cl_command_queue clCreateCommandQueue(cl_context context, cl_device_id device,
                                      cl_command_queue_properties properties, cl_int* status) {
  return created(__func__, status);
}

cl_mem clCreateBuffer(cl_context context, cl_mem_flags flags, size_t size, void* host, cl_int* status) {
  static uintptr_t buffers;
  return created(__func__, status) != NULL ? (cl_mem)++buffers : NULL;
}

cl_program clCreateProgramWithSource(cl_context context, cl_uint count, const char** sources,
                                     const size_t* sizes, cl_int* status) {
  has_kernel = false;
  return created(__func__, status);
}

cl_program clCreateProgramWithBinary(cl_context context, cl_uint count, const cl_device_id* devices,
                                     const size_t* sizes, const unsigned char** binaries, cl_int* accepted,
                                     cl_int* status) {
  record("binary %.*s\n", (int)sizes[0], binaries[0]);
  return created(__func__, status);
}

// As with Arm's driver, a program's binary has machine code only once a kernel has been made of it.
cl_int clGetProgramInfo(cl_program program, cl_program_info what, size_t room, void* to, size_t* size) {
  const char* binary = has_kernel ? "machine code" : "intermediate code";
  if (what == CL_PROGRAM_BINARY_SIZES) {
    return NUMBER(size_t, strlen(binary));
  }
  memcpy(*(char**)to, binary, strlen(binary));
  return called(__func__);
}

// STANDIN_KILLED is the status of every kernel, though clFinish succeeds.
cl_int clGetEventInfo(cl_event event, cl_event_info what, size_t room, void* to, size_t* size) {
  return NUMBER(cl_int, atoi(setting("STANDIN_KILLED", "0")));
}

// Some builds of libmali name display functions that a board without a display lacks.
void wl_display_connect(void);
void open_display(void) { wl_display_connect(); }

cl_kernel clCreateKernel(cl_program program, const char* name, cl_int* status) {
  has_kernel = true;
  return created(__func__, status);
}

cl_int clBuildProgram(cl_program program, cl_uint count, const cl_device_id* devices, const char* options,
                      void (*notify)(cl_program, void*), void* user) {
  return called(__func__);
}

cl_int clGetProgramBuildInfo(cl_program program, cl_device_id device, cl_program_build_info what,
                             size_t room, void* to, size_t* size) {
  return TEXT("the stand-in's build log");
}

cl_int clGetKernelWorkGroupInfo(cl_kernel kernel, cl_device_id device, cl_kernel_work_group_info what,
                                size_t room, void* to, size_t* size) {
  cl_int status = called(__func__);
  return status != CL_SUCCESS ? status : NUMBER(size_t, KERNEL_WORK_GROUP);
}

cl_int clSetKernelArg(cl_kernel kernel, cl_uint index, size_t size, const void* value) {
  return called(__func__);
}

cl_int clEnqueueNDRangeKernel(cl_command_queue queue, cl_kernel kernel, cl_uint dimensions,
                              const size_t* offset, const size_t* global, const size_t* local,
                              cl_uint waits, const cl_event* wait_for, cl_event* done) {
  return called(__func__);
}

cl_int clEnqueueWriteBuffer(cl_command_queue queue, cl_mem buffer, cl_bool blocking, size_t offset,
                            size_t size, const void* host, cl_uint waits, const cl_event* wait_for,
                            cl_event* done) {
  return called(__func__);
}

cl_int clEnqueueReadBuffer(cl_command_queue queue, cl_mem buffer, cl_bool blocking, size_t offset,
                           size_t size, void* host, cl_uint waits, const cl_event* wait_for,
                           cl_event* done) {
  return called(__func__);
}

cl_int clEnqueueCopyBuffer(cl_command_queue queue, cl_mem from, cl_mem to, size_t from_offset,
                           size_t to_offset, size_t size, cl_uint waits, const cl_event* wait_for,
                           cl_event* done) {
  return called(__func__);
}

cl_int clFlush(cl_command_queue queue) { return called(__func__); }
cl_int clReleaseEvent(cl_event event) { return called(__func__); }
cl_int clFinish(cl_command_queue queue) { return called(__func__); }
cl_int clReleaseMemObject(cl_mem buffer) { return called(__func__); }
cl_int clReleaseProgram(cl_program program) { return called(__func__); }
cl_int clReleaseKernel(cl_kernel kernel) { return called(__func__); }
