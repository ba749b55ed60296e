// libFuzzer's entry to the module parser, and to all that reads a parsed module.
#include <stdlib.h>
#include <string.h>

#include "error.h"
#include "runtime/launch.h"
#include "runtime/module.h"

// The input's own bytes serve as the values of a call.
static void prepare_launch(const Kernel* kernel, const uint8_t* bytes, size_t size) {
  static TVMFFIAny values[MAX_ARGUMENTS + EXTENT_KINDS];
  static Launch launch;
  size_t count = kernel->argument_count + kernel->extent_count;
  for (size_t i = 0; i < count; i++) {
    values[i].type_index = kTVMFFIInt;
    values[i].v_int64 = (int64_t)bytes[i % size] * INT32_MAX / UINT8_MAX;
    if (i < kernel->argument_count && kernel->arguments[i] == ARGUMENT_POINTER) {
      values[i].type_index = kTVMFFIOpaquePtr;
    } else if (i < kernel->argument_count && kernel->arguments[i] >= ARGUMENT_FLOAT32) {
      values[i].type_index = kTVMFFIFloat;
    }
  }
  if (launch_prepare(kernel, values, count, &launch) && launch.threads_per_block == 0) {
    abort();
  }
}

int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t size) {
  Module* module = module_parse((const char*)bytes, size);
  if (module == NULL) {
    if (last_error()[0] == '\0') {
      abort();
    }
    return 0;
  }
  for (size_t i = 0; i < module->kernel_count; i++) {
    const Kernel* kernel = &module->kernels[i];
    size_t source_size = 0;
    const char* source = module_source(module, kernel, &source_size);
    bool source_is_inside = source == NULL || source + source_size <= module->code + module->code_size;
    if (!source_is_inside || module_find(module, kernel->name, strlen(kernel->name)) == NULL) {
      abort();
    }
    prepare_launch(kernel, bytes, size);
  }
  module_free(module);
  return 0;
}
