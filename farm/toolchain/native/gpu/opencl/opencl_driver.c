// Buffers and kernels on OpenCL. A buffer's cl_mem serves TVM as its data pointer.
#include <stdlib.h>
#include <string.h>

#include "../driver.h"
#include "../error.h"
#include "opencl_api.h"

struct LoadedKernel {
  cl_kernel handle;
  size_t max_threads;
};

static cl_context context;
static cl_command_queue queue;

bool driver_enter(void) {
  cl_int status = CL_SUCCESS;
  cl.last_status = CL_SUCCESS;
  if (context == NULL) {
    const intptr_t properties[] = {CL_CONTEXT_PLATFORM, (intptr_t)cl.platform, 0};
    context = cl.clCreateContext(properties, 1, &cl.device, NULL, NULL, &status);
    if (!opencl_check("clCreateContext", status)) {
      return false;
    }
  }
  if (queue == NULL) {
    queue = cl.clCreateCommandQueue(context, cl.device, 0, &status);
  }
  return opencl_check("clCreateCommandQueue", status);
}

bool driver_ran_out_of_memory(void) {
  return cl.last_status == CL_MEM_OBJECT_ALLOCATION_FAILURE || cl.last_status == CL_OUT_OF_HOST_MEMORY;
}

void* driver_allocate(size_t size) {
  cl_int status = CL_SUCCESS;
  cl_mem buffer = cl.clCreateBuffer(context, CL_MEM_READ_WRITE, size, NULL, &status);
  return opencl_check("clCreateBuffer", status) ? buffer : NULL;
}

// Releases are not checked: TVM asks for them in destructors, where an error has nowhere to go.
void driver_free(void* buffer) { cl.clReleaseMemObject(buffer); }

bool driver_write(void* buffer, size_t offset, const void* host, size_t size) {
  return OPENCL_CALL(clEnqueueWriteBuffer, queue, buffer, CL_TRUE, offset, size, host, 0, NULL, NULL);
}

bool driver_read(void* host, void* buffer, size_t offset, size_t size) {
  return OPENCL_CALL(clEnqueueReadBuffer, queue, buffer, CL_TRUE, offset, size, host, 0, NULL, NULL);
}

bool driver_copy(void* to, size_t to_offset, void* from, size_t from_offset, size_t size) {
  return OPENCL_CALL(clEnqueueCopyBuffer, queue, from, to, from_offset, to_offset, size, 0, NULL, NULL);
}

static void add_build_log(cl_program program) {
  size_t size = 0;
  if (cl.clGetProgramBuildInfo(program, cl.device, CL_PROGRAM_BUILD_LOG, 0, NULL, &size) != CL_SUCCESS) {
    return;
  }
  char* log = calloc(size + 1, 1);
  if (log == NULL) {
    return;
  }
  if (cl.clGetProgramBuildInfo(program, cl.device, CL_PROGRAM_BUILD_LOG, size, log, NULL) == CL_SUCCESS) {
    fail("%s:\n%s", last_error(), log);
  }
  free(log);
}

static bool build(cl_program program, const char* name, struct LoadedKernel* loaded) {
  if (!OPENCL_CALL(clBuildProgram, program, 1, &cl.device, "", NULL, NULL)) {
    add_build_log(program);
    return false;
  }
  cl_int status = CL_SUCCESS;
  loaded->handle = cl.clCreateKernel(program, name, &status);
  if (!opencl_check("clCreateKernel", status)) {
    return false;
  }
  if (!OPENCL_CALL(clGetKernelWorkGroupInfo, loaded->handle, cl.device, CL_KERNEL_WORK_GROUP_SIZE,
                   sizeof loaded->max_threads, &loaded->max_threads, NULL)) {
    cl.clReleaseKernel(loaded->handle);
    return false;
  }
  return true;
}

static bool load(const Module* module, Kernel* kernel) {
  if (strcmp(module->format, "cl") != 0) {
    return fail("its code is in the format \"%s\"; only OpenCL source can be loaded", module->format);
  }
  size_t size = 0;
  const char* source = module_source(module, kernel, &size);
  if (source == NULL) {
    return false;
  }
  cl_int status = CL_SUCCESS;
  cl_program program = cl.clCreateProgramWithSource(context, 1, &source, &size, &status);
  if (!opencl_check("clCreateProgramWithSource", status)) {
    return false;
  }
  struct LoadedKernel* loaded = calloc(1, sizeof *loaded);
  if (loaded == NULL) {
    fail("the host has no memory left to load it");
  } else if (build(program, kernel->name, loaded)) {
    kernel->loaded = loaded;
  } else {
    free(loaded);
  }
  // A kernel keeps its program alive.
  cl.clReleaseProgram(program);
  return kernel->loaded != NULL;
}

bool driver_launch(Module* module, Kernel* kernel, Launch* launch) {
  if (kernel->loaded == NULL && !load(module, kernel)) {
    return false;
  }
  if (launch->shared_bytes > 0) {
    return fail("it uses dynamic shared memory, which only CUDA has; use the scope \"shared\"");
  }
  // On Mali, a kernel that needs many registers gets smaller work groups than the device's largest.
  if (launch->threads_per_block > kernel->loaded->max_threads) {
    return fail("its work groups have %zu threads, but the driver allows this kernel %zu; lower the "
                "target's max_threads_per_block",
                launch->threads_per_block, kernel->loaded->max_threads);
  }
  cl_kernel handle = kernel->loaded->handle;
  for (cl_uint i = 0; i < kernel->argument_count; i++) {
    if (!OPENCL_CALL(clSetKernelArg, handle, i, launch->arguments[i].size, &launch->arguments[i].value)) {
      return false;
    }
  }
  size_t global[DIMENSIONS];
  for (int axis = 0; axis < DIMENSIONS; axis++) {
    global[axis] = launch->blocks[axis] * launch->threads[axis];
  }
  return OPENCL_CALL(clEnqueueNDRangeKernel, queue, handle, DIMENSIONS, NULL, global, launch->threads, 0,
                     NULL, NULL);
}

void driver_unload(Module* module) {
  for (size_t i = 0; i < module->kernel_count; i++) {
    struct LoadedKernel* loaded = module->kernels[i].loaded;
    if (loaded != NULL) {
      cl.clReleaseKernel(loaded->handle);
      free(loaded);
    }
  }
}

bool driver_wait(void) { return OPENCL_CALL(clFinish, queue); }
