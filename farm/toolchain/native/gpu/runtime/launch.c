#include "launch.h"

#include <inttypes.h>

#include "../error.h"

static bool is_integer(const TVMFFIAny* value) {
  return value->type_index == kTVMFFIInt || value->type_index == kTVMFFIBool;
}

// TVM passes every integer as an int64 and every real as a double. False if `value` is of another kind.
static bool narrow(ArgumentType type, const TVMFFIAny* value, Argument* argument) {
  switch (type) {
    case ARGUMENT_POINTER:
      *argument = (Argument){.value.pointer = value->v_ptr, .size = sizeof(void*)};
      return value->type_index == kTVMFFIOpaquePtr || value->type_index == kTVMFFINone;
    case ARGUMENT_INT8:
      *argument = (Argument){.value.int8 = (int8_t)value->v_int64, .size = sizeof(int8_t)};
      return is_integer(value);
    case ARGUMENT_INT16:
      *argument = (Argument){.value.int16 = (int16_t)value->v_int64, .size = sizeof(int16_t)};
      return is_integer(value);
    case ARGUMENT_INT32:
      *argument = (Argument){.value.int32 = (int32_t)value->v_int64, .size = sizeof(int32_t)};
      return is_integer(value);
    case ARGUMENT_INT64:
      *argument = (Argument){.value.int64 = value->v_int64, .size = sizeof(int64_t)};
      return is_integer(value);
    case ARGUMENT_FLOAT32:
      *argument = (Argument){.value.float32 = (float)value->v_float64, .size = sizeof(float)};
      return value->type_index == kTVMFFIFloat;
    case ARGUMENT_FLOAT64:
      *argument = (Argument){.value.float64 = value->v_float64, .size = sizeof(double)};
      return value->type_index == kTVMFFIFloat;
  }
  return false;
}

static bool read_sizes(const Kernel* kernel, const TVMFFIAny* values, Launch* launch) {
  size_t extents[EXTENT_KINDS] = {0};
  for (size_t i = 0; i < kernel->extent_count; i++) {
    // CUDA takes 32-bit sizes, and within them OpenCL's blocks times threads cannot overflow.
    if (!is_integer(&values[i]) || values[i].v_int64 < 0 || values[i].v_int64 > INT32_MAX) {
      return fail("kernel %s: launch size %zu must be an integer from 0 to %" PRId32, kernel->name, i,
                  INT32_MAX);
    }
    extents[kernel->extents[i]] = (size_t)values[i].v_int64;
  }
  launch->threads_per_block = 1;
  for (int axis = 0; axis < DIMENSIONS; axis++) {
    // Drivers refuse an empty launch. As in TVM's runtimes, the kernel's own bounds check covers it.
    size_t blocks = extents[EXTENT_BLOCKS_X + axis];
    size_t threads = extents[EXTENT_THREADS_X + axis];
    launch->blocks[axis] = blocks > 0 ? blocks : 1;
    launch->threads[axis] = threads > 0 ? threads : 1;
    if (__builtin_mul_overflow(launch->threads_per_block, launch->threads[axis],
                               &launch->threads_per_block)) {
      return fail("kernel %s: its work group has too many threads to count", kernel->name);
    }
  }
  launch->shared_bytes = extents[EXTENT_SHARED_BYTES];
  return true;
}

bool launch_prepare(const Kernel* kernel, const TVMFFIAny* values, size_t count, Launch* launch) {
  if (count != kernel->argument_count + kernel->extent_count) {
    return fail("kernel %s takes %zu arguments and %zu launch sizes, but was given %zu values",
                kernel->name, kernel->argument_count, kernel->extent_count, count);
  }
  for (size_t i = 0; i < kernel->argument_count; i++) {
    if (!narrow(kernel->arguments[i], &values[i], &launch->arguments[i])) {
      return fail("kernel %s: argument %zu has the wrong type", kernel->name, i);
    }
  }
  return read_sizes(kernel, values + kernel->argument_count, launch);
}
