// Buffers and kernels on CUDA's driver API, in the primary context and on its default stream.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "../error.h"
#include "../runtime/driver.h"
#include "cuda_api.h"

struct LoadedModule {
  CUmodule handle;
};

struct LoadedKernel {
  CUfunction handle;
  size_t shared_bytes_allowed;
};

static CUcontext context;

static CUdeviceptr address(const void* buffer, size_t offset) { return (uintptr_t)buffer + offset; }

bool driver_enter(void) {
  if (context == NULL && !CUDA_CALL(cuDevicePrimaryCtxRetain, &context, cuda.device)) {
    context = NULL;
    return false;
  }
  return CUDA_CALL(cuCtxSetCurrent, context);
}

bool driver_ran_out_of_memory(void) { return cuda.last_status == CUDA_ERROR_OUT_OF_MEMORY; }

void* driver_allocate(size_t size) {
  CUdeviceptr buffer = 0;
  return CUDA_CALL(cuMemAlloc_v2, &buffer, size) ? (void*)(uintptr_t)buffer : NULL;
}

// Releases are not checked: TVM asks for them in destructors, where an error has nowhere to go.
void driver_free(void* buffer) { cuda.cuMemFree_v2(address(buffer, 0)); }

bool driver_write(void* buffer, size_t offset, const void* host, size_t size) {
  return CUDA_CALL(cuMemcpyHtoD_v2, address(buffer, offset), host, size);
}

bool driver_read(void* host, void* buffer, size_t offset, size_t size) {
  return CUDA_CALL(cuMemcpyDtoH_v2, host, address(buffer, offset), size);
}

bool driver_copy(void* to, size_t to_offset, void* from, size_t from_offset, size_t size) {
  return CUDA_CALL(cuMemcpyDtoD_v2, address(to, to_offset), address(from, from_offset), size);
}

static bool load_module(Module* module) {
  if (strcmp(module->format, "cuda") == 0) {
    return fail(
        "the library holds CUDA source, and the device has no compiler; export it with "
        "farm.compiler.gpu.export.export_library, which embeds a cubin");
  }
  struct LoadedModule* loaded = calloc(1, sizeof *loaded);
  if (loaded == NULL) {
    fail("the host has no memory left to load it");
    return blame_memory();
  }
  if (!CUDA_CALL(cuModuleLoadData, &loaded->handle, module->code)) {
    free(loaded);
    return false;
  }
  module->loaded = loaded;
  return true;
}

static bool load_kernel(Module* module, Kernel* kernel) {
  if (module->loaded == NULL && !load_module(module)) {
    return false;
  }
  struct LoadedKernel* loaded = calloc(1, sizeof *loaded);
  if (loaded == NULL) {
    fail("the host has no memory left to load it");
    return blame_memory();
  }
  if (!CUDA_CALL(cuModuleGetFunction, &loaded->handle, module->loaded->handle, kernel->name)) {
    free(loaded);
    return false;
  }
  kernel->loaded = loaded;
  return true;
}

// A kernel must ask for more than 48 KiB. Its static memory counts too, so any dynamic size may need it.
static bool allow_shared_memory(struct LoadedKernel* loaded, size_t bytes) {
  if (bytes <= loaded->shared_bytes_allowed) {
    return true;
  }
  if (!CUDA_CALL(cuFuncSetAttribute, loaded->handle, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                 (int)bytes)) {
    return fail("the GPU refuses it %zu bytes of dynamic shared memory (%s)", bytes, last_error());
  }
  loaded->shared_bytes_allowed = bytes;
  return true;
}

static bool prepare(Module* module, Kernel* kernel, const Launch* launch) {
  return (kernel->loaded != NULL || load_kernel(module, kernel)) &&
         allow_shared_memory(kernel->loaded, launch->shared_bytes);
}

static bool launch_on(CUstream stream, const Kernel* kernel, Launch* launch) {
  void* arguments[MAX_ARGUMENTS];
  for (size_t i = 0; i < kernel->argument_count; i++) {
    arguments[i] = &launch->arguments[i].value;
  }
  const size_t* blocks = launch->blocks;
  const size_t* threads = launch->threads;
  return CUDA_CALL(cuLaunchKernel, kernel->loaded->handle,
                   (unsigned)blocks[0], (unsigned)blocks[1], (unsigned)blocks[2],
                   (unsigned)threads[0], (unsigned)threads[1], (unsigned)threads[2],
                   (unsigned)launch->shared_bytes, stream, arguments, NULL);
}

bool driver_launch(Module* module, Kernel* kernel, Launch* launch) {
  return prepare(module, kernel, launch) && launch_on(NULL, kernel, launch);
}

void driver_unload(Module* module) {
  for (size_t i = 0; i < module->kernel_count; i++) {
    free(module->kernels[i].loaded);
  }
  if (module->loaded != NULL) {
    // Its kernels may still be queued.
    cuda.cuCtxSynchronize();
    cuda.cuModuleUnload(module->loaded->handle);
    free(module->loaded);
  }
}

bool driver_wait(void) { return cuda_check("cuCtxSynchronize", cuda.cuCtxSynchronize()); }

bool driver_has_graphs(void) { return cuda.has_graphs; }

static bool capture(CUstream stream, Recorded* first, CUgraph* graph) {
  if (!CUDA_CALL(cuStreamBeginCapture_v2, stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)) {
    return false;
  }
  bool launched = true;
  for (Recorded* each = first; each != NULL && launched; each = each->next) {
    launched = launch_on(stream, each->kernel, &each->launch);
  }
  return CUDA_CALL(cuStreamEndCapture, stream, graph) && launched;
}

// The default stream cannot be captured, and nothing may be loaded during a capture.
void* driver_make_graph(Recorded* first) {
  for (Recorded* each = first; each != NULL; each = each->next) {
    if (!prepare(each->module, each->kernel, &each->launch)) {
      return NULL;
    }
  }
  CUstream stream = NULL;
  if (!CUDA_CALL(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING)) {
    return NULL;
  }
  CUgraph graph = NULL;
  CUgraphExec ready = NULL;
  bool made = capture(stream, first, &graph) && CUDA_CALL(cuGraphInstantiateWithFlags, &ready, graph, 0);
  if (graph != NULL) {
    cuda.cuGraphDestroy(graph);
  }
  cuda.cuStreamDestroy_v2(stream);
  return made ? ready : NULL;
}

bool driver_launch_graph(void* graph) { return CUDA_CALL(cuGraphLaunch, graph, NULL); }

void driver_free_graph(void* graph) { cuda.cuGraphExecDestroy(graph); }
