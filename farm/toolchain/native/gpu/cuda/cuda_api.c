#include "cuda_api.h"

#include <dlfcn.h>

#include "../error.h"

Cuda cuda;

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
  return fail("%s failed with %s: %s", call, name, text);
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
  return true;
}
