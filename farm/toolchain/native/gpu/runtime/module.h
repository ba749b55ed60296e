// The bytes in which TVM saves a CUDA or OpenCL module: a table of kernels, then their code.
#pragma once

#include <stddef.h>

typedef enum {
  ARGUMENT_POINTER,
  ARGUMENT_INT8,
  ARGUMENT_INT16,
  ARGUMENT_INT32,
  ARGUMENT_INT64,
  ARGUMENT_FLOAT32,
  ARGUMENT_FLOAT64,
} ArgumentType;

// What each of the integers that follow a kernel's arguments in a call stands for.
typedef enum {
  EXTENT_BLOCKS_X,
  EXTENT_BLOCKS_Y,
  EXTENT_BLOCKS_Z,
  EXTENT_THREADS_X,
  EXTENT_THREADS_Y,
  EXTENT_THREADS_Z,
  EXTENT_SHARED_BYTES,
  EXTENT_KINDS,
} ExtentKind;

// CUDA gives a kernel 4096 bytes of parameters, which is this many pointers; OpenCL promises fewer.
enum { MAX_ARGUMENTS = 512 };

typedef struct {
  char* name;
  size_t argument_count;
  ArgumentType* arguments;
  size_t extent_count;
  ExtentKind extents[EXTENT_KINDS];
  struct LoadedKernel* loaded;  // The driver's, from the first launch on.
} Kernel;

typedef struct {
  char* format;
  size_t kernel_count;
  Kernel* kernels;
  char* code;  // Followed by a zero byte, which `code_size` leaves out.
  size_t code_size;
  struct LoadedModule* loaded;  // The driver's, where it loads all kernels at once.
} Module;

// Copies what it needs, so `bytes` need not outlive the call.
Module* module_parse(const char* bytes, size_t size);

void module_free(Module* module);

// NULL, and no error, if there is none of that name.
Kernel* module_find(const Module* module, const char* name, size_t name_size);

// The part of an OpenCL module's code that is this kernel's own program.
const char* module_source(const Module* module, const Kernel* kernel, size_t* size);
