#include "cuda_api.h"

#include <dlfcn.h>

#include "../error.h"

Cuda cuda;

static bool ends_context(CUresult status) {
  return status == CUDA_ERROR_ILLEGAL_ADDRESS || status == CUDA_ERROR_LAUNCH_TIMEOUT ||
         (status >= CUDA_ERROR_HARDWARE_STACK_ERROR && status <= CUDA_ERROR_LAUNCH_FAILED);
}

bool cuda_check(const char* call, CUresult status) {
  cuda.last_status = status;
  if (status == CUDA_SUCCESS) {
    return true;
  }
  const char* name = NULL;
  const char* text = NULL;
  if (cuda.cuGetErrorName(status, &name) != CUDA_SUCCESS ||
      cuda.cuGetErrorString(status, &text) != CUDA_SUCCESS) {
    return fail("%s failed with status %d", call, (int)status);
  }
  const char* lost = ends_context(status) ? ". A kernel did this, and the process can use the GPU no more" : "";
  return fail("%s failed with %s: %s%s", call, name, text, lost);
}

bool cuda_load(const char* library) {
  // Never closed: the driver starts threads.
  void* handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
  if (handle == NULL) {
    return fail("%s", dlerror());
  }
#define LOAD(name)                               \
  cuda.name = dlsym(handle, #name);              \
  if (cuda.name == NULL) {                       \
    return fail("%s has no %s", library, #name); \
  }
  CUDA_FUNCTIONS(LOAD)
#undef LOAD
  cuda.has_graphs = true;
#define LOAD(name)                  \
  cuda.name = dlsym(handle, #name); \
  cuda.has_graphs = cuda.has_graphs && cuda.name != NULL;
  CUDA_GRAPH_FUNCTIONS(LOAD)
#undef LOAD
  return true;
}
