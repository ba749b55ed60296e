// Buffers and kernels on OpenCL. A buffer's cl_mem serves TVM as its data pointer.
#include <stdlib.h>
#include <string.h>

#include "../error.h"
#include "../runtime/driver.h"
#include "opencl_api.h"
#include "opencl_cache.h"

// Arm's driver starts no work until its queue is flushed.
enum { LAUNCHES_PER_FLUSH = 16 };

struct LoadedKernel {
  cl_kernel handle;
  size_t max_threads;
};

static cl_context context;
static cl_command_queue queue;
static cl_event launches[MAX_QUEUED_LAUNCHES];
static size_t launch_count;

// After a wait, which can succeed although the driver has killed a kernel.
static bool check_launches(void) {
  cl_int worst = CL_SUCCESS;
  for (size_t i = 0; i < launch_count; i++) {
    cl_int status = CL_SUCCESS;
    cl_int asked = cl.clGetEventInfo(launches[i], CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof status, &status, NULL);
    if (worst == CL_SUCCESS && (asked != CL_SUCCESS || status < 0)) {
      worst = asked != CL_SUCCESS ? asked : status;
    }
    cl.clReleaseEvent(launches[i]);
  }
  launch_count = 0;
  return opencl_check("a kernel", worst) ||
         fail("%s: the driver stopped it. It faulted, or outlasted the driver's watchdog (half a second "
              "with Panfrost); dmesg on the device says which",
              last_error());
}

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
  return OPENCL_CALL(clEnqueueReadBuffer, queue, buffer, CL_TRUE, offset, size, host, 0, NULL, NULL) &&
         check_launches();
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

static cl_program compile(const char* source, size_t size) {
  cl_int status = CL_SUCCESS;
  cl_program program = cl.clCreateProgramWithSource(context, 1, &source, &size, &status);
  if (!opencl_check("clCreateProgramWithSource", status)) {
    return NULL;
  }
  if (!OPENCL_CALL(clBuildProgram, program, 1, &cl.device, "", NULL, NULL)) {
    add_build_log(program);
    cl.clReleaseProgram(program);
    return NULL;
  }
  return program;
}

static bool create_kernel(cl_program program, const char* name, struct LoadedKernel* loaded) {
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
  cl_program cached = cache_find(context, source, size);
  cl_program program = cached != NULL ? cached : compile(source, size);
  if (program == NULL) {
    return false;
  }
  struct LoadedKernel* loaded = calloc(1, sizeof *loaded);
  if (loaded == NULL) {
    fail("the host has no memory left to load it");
    blame_memory();
  } else if (create_kernel(program, kernel->name, loaded)) {
    kernel->loaded = loaded;
    if (cached == NULL) {
      cache_keep(program, source, size);
    }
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
  if ((launch_count == MAX_QUEUED_LAUNCHES && !driver_wait()) ||
      !OPENCL_CALL(clEnqueueNDRangeKernel, queue, handle, DIMENSIONS, NULL, global, launch->threads, 0, NULL,
                   &launches[launch_count])) {
    return false;
  }
  return launch_count++ % LAUNCHES_PER_FLUSH != 0 || OPENCL_CALL(clFlush, queue);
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

bool driver_wait(void) { return OPENCL_CALL(clFinish, queue) && check_launches(); }

// OpenCL's command buffers are an extension that few drivers have.
bool driver_has_graphs(void) { return false; }
void* driver_make_graph(Recorded* first __attribute__((unused))) { return NULL; }
bool driver_launch_graph(void* graph __attribute__((unused))) { return fail("OpenCL has no graphs"); }
void driver_free_graph(void* graph __attribute__((unused))) {}
