// Little-endian, where `text` is a u64 length and that many bytes, and `list` a u64 count and items:
//
//   module = text format, list of kernel, text code
//   kernel = text key, text name, list of DLDataType, list of text extent, list of i32 extra
#include "module.h"

#include <dlpack/dlpack.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "../error.h"

enum {
  SMALLEST_KERNEL_BYTES = 5 * sizeof(uint64_t),
  LONGEST_QUOTE = 80,
};

static const char SOURCE_MARK[] = "// Function: ";

static const char* const EXTENT_NAMES[EXTENT_KINDS] = {
    [EXTENT_BLOCKS_X] = "blockIdx.x",
    [EXTENT_BLOCKS_Y] = "blockIdx.y",
    [EXTENT_BLOCKS_Z] = "blockIdx.z",
    [EXTENT_THREADS_X] = "threadIdx.x",
    [EXTENT_THREADS_Y] = "threadIdx.y",
    [EXTENT_THREADS_Z] = "threadIdx.z",
    [EXTENT_SHARED_BYTES] = "tirx.use_dyn_shared_memory",
};

static const struct {
  uint8_t code;
  uint8_t bits;
  ArgumentType type;
} SCALAR_TYPES[] = {
    {kDLBool, 8, ARGUMENT_INT8},      {kDLInt, 8, ARGUMENT_INT8},       {kDLUInt, 8, ARGUMENT_INT8},
    {kDLInt, 16, ARGUMENT_INT16},     {kDLUInt, 16, ARGUMENT_INT16},    {kDLInt, 32, ARGUMENT_INT32},
    {kDLUInt, 32, ARGUMENT_INT32},    {kDLInt, 64, ARGUMENT_INT64},     {kDLUInt, 64, ARGUMENT_INT64},
    {kDLFloat, 32, ARGUMENT_FLOAT32}, {kDLFloat, 64, ARGUMENT_FLOAT64},
};

typedef struct {
  const char* data;
  size_t size;
} Span;

static bool equals(Span span, const char* text) {
  return span.size == strlen(text) && memcmp(span.data, text, span.size) == 0;
}

static bool damaged(void) {
  return fail("the library's GPU code is damaged, or was saved by another version of TVM; build it again");
}

static bool not_launchable(const Kernel* kernel, Span feature) {
  int shown = feature.size < LONGEST_QUOTE ? (int)feature.size : LONGEST_QUOTE;
  return fail("kernel %s needs %.*s, which the farm's GPU plug-in lacks; set runtime_dir to a TVM build",
              kernel->name, shown, feature.data);
}

static void* allocate(size_t count, size_t size) {
  // One more, so that an empty list is not NULL and a text ends in a zero.
  void* items = calloc(count + 1, size);
  if (items == NULL) {
    fail("the host has no memory left to load the GPU code");
    blame_memory();
  }
  return items;
}

static bool read_value(Span* rest, void* value, size_t size) {
  if (size > rest->size) {
    return damaged();
  }
  memcpy(value, rest->data, size);
  rest->data += size;
  rest->size -= size;
  return true;
}

// Refuses a count that the remaining bytes cannot hold, before anything is allocated for it.
static bool read_count(Span* rest, size_t item_bytes, size_t* count) {
  uint64_t value = 0;
  if (!read_value(rest, &value, sizeof value) || value > rest->size / item_bytes) {
    return damaged();
  }
  *count = (size_t)value;
  return true;
}

static bool read_span(Span* rest, Span* text) {
  if (!read_count(rest, 1, &text->size)) {
    return false;
  }
  text->data = rest->data;
  rest->data += text->size;
  rest->size -= text->size;
  return true;
}

static bool read_text(Span* rest, char** text, size_t* size) {
  Span span = {0};
  if (!read_span(rest, &span)) {
    return false;
  }
  *text = allocate(span.size, 1);
  if (*text == NULL) {
    return false;
  }
  memcpy(*text, span.data, span.size);
  *size = span.size;
  return true;
}

static bool read_name(Span* rest, char** name) {
  size_t size = 0;
  if (!read_text(rest, name, &size)) {
    return false;
  }
  return strlen(*name) == size || damaged();
}

static bool argument_type(const Kernel* kernel, DLDataType saved, ArgumentType* type) {
  if (saved.code == kDLOpaqueHandle) {
    *type = ARGUMENT_POINTER;
    return true;
  }
  for (size_t i = 0; i < sizeof SCALAR_TYPES / sizeof *SCALAR_TYPES; i++) {
    if (saved.code == SCALAR_TYPES[i].code && saved.bits == SCALAR_TYPES[i].bits && saved.lanes == 1) {
      *type = SCALAR_TYPES[i].type;
      return true;
    }
  }
  return fail("kernel %s takes a scalar that cannot be passed (type code %u, %u bits, %u lanes)",
              kernel->name, saved.code, saved.bits, saved.lanes);
}

static bool read_arguments(Span* rest, Kernel* kernel) {
  if (!read_count(rest, sizeof(DLDataType), &kernel->argument_count)) {
    return false;
  }
  if (kernel->argument_count > MAX_ARGUMENTS) {
    return fail("kernel %s takes %zu arguments; the limit is %d", kernel->name, kernel->argument_count,
                MAX_ARGUMENTS);
  }
  kernel->arguments = allocate(kernel->argument_count, sizeof *kernel->arguments);
  if (kernel->arguments == NULL) {
    return false;
  }
  for (size_t i = 0; i < kernel->argument_count; i++) {
    DLDataType saved = {0};
    if (!read_value(rest, &saved, sizeof saved) || !argument_type(kernel, saved, &kernel->arguments[i])) {
      return false;
    }
  }
  return true;
}

static bool read_extents(Span* rest, Kernel* kernel) {
  size_t count = 0;
  if (!read_count(rest, sizeof(uint64_t), &count)) {
    return false;
  }
  bool seen[EXTENT_KINDS] = {false};
  for (size_t i = 0; i < count; i++) {
    Span name = {0};
    if (!read_span(rest, &name)) {
      return false;
    }
    ExtentKind kind = 0;
    while (kind < EXTENT_KINDS && !equals(name, EXTENT_NAMES[kind])) {
      kind++;
    }
    if (kind == EXTENT_KINDS) {
      return not_launchable(kernel, name);
    }
    if (seen[kind]) {
      return damaged();
    }
    seen[kind] = true;
    kernel->extents[kernel->extent_count++] = kind;
  }
  return true;
}

// An extra other than zero marks its argument as a tensor map, which is passed by value.
static bool read_extras(Span* rest, const Kernel* kernel) {
  static const char FEATURE[] = "tensor maps";
  size_t count = 0;
  if (!read_count(rest, sizeof(int32_t), &count)) {
    return false;
  }
  for (size_t i = 0; i < count; i++) {
    int32_t extra = 0;
    if (!read_value(rest, &extra, sizeof extra)) {
      return false;
    }
    if (extra != 0) {
      return not_launchable(kernel, (Span){FEATURE, strlen(FEATURE)});
    }
  }
  return true;
}

static bool read_kernel(Span* rest, Kernel* kernel) {
  // The key is the kernel's symbol; the name after it repeats the key, or is empty.
  Span repeated = {0};
  if (!read_name(rest, &kernel->name) || !read_span(rest, &repeated)) {
    return false;
  }
  return read_arguments(rest, kernel) && read_extents(rest, kernel) && read_extras(rest, kernel);
}

static bool read_module(Span* rest, Module* module) {
  size_t count = 0;
  if (!read_name(rest, &module->format) || !read_count(rest, SMALLEST_KERNEL_BYTES, &count)) {
    return false;
  }
  module->kernels = allocate(count, sizeof *module->kernels);
  if (module->kernels == NULL) {
    return false;
  }
  module->kernel_count = count;
  for (size_t i = 0; i < count; i++) {
    if (!read_kernel(rest, &module->kernels[i])) {
      return false;
    }
  }
  if (!read_text(rest, &module->code, &module->code_size)) {
    return false;
  }
  return rest->size == 0 || damaged();
}

Module* module_parse(const char* bytes, size_t size) {
  Span rest = {bytes, size};
  Module* module = allocate(0, sizeof *module);
  if (module != NULL && !read_module(&rest, module)) {
    module_free(module);
    return NULL;
  }
  return module;
}

void module_free(Module* module) {
  for (size_t i = 0; i < module->kernel_count; i++) {
    free(module->kernels[i].name);
    free(module->kernels[i].arguments);
  }
  free(module->kernels);
  free(module->format);
  free(module->code);
  free(module);
}

Kernel* module_find(const Module* module, const char* name, size_t name_size) {
  for (size_t i = 0; i < module->kernel_count; i++) {
    if (equals((Span){name, name_size}, module->kernels[i].name)) {
      return &module->kernels[i];
    }
  }
  return NULL;
}

// TVM joins one whole program for each kernel, and two may define the same helper.
const char* module_source(const Module* module, const Kernel* kernel, size_t* size) {
  const char* mark = strstr(module->code, SOURCE_MARK);
  while (mark != NULL) {
    const char* name = mark + strlen(SOURCE_MARK);
    const char* next = strstr(name, SOURCE_MARK);
    if (equals((Span){name, strcspn(name, "\n")}, kernel->name)) {
      *size = next != NULL ? (size_t)(next - mark) : strlen(mark);
      return mark;
    }
    mark = next;
  }
  fail("the library lists the kernel %s but holds no source for it; build it again", kernel->name);
  return NULL;
}
