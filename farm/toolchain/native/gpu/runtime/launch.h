// Turns a call from TVM's host code into what a driver wants: narrowed arguments and launch sizes.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <tvm/ffi/c_api.h>

#include "module.h"

enum { DIMENSIONS = 3 };

typedef struct {
  union {
    void* pointer;
    int8_t int8;
    int16_t int16;
    int32_t int32;
    int64_t int64;
    float float32;
    double float64;
  } value;
  size_t size;
} Argument;

typedef struct {
  size_t blocks[DIMENSIONS];
  size_t threads[DIMENSIONS];
  size_t threads_per_block;
  size_t shared_bytes;
  Argument arguments[MAX_ARGUMENTS];
} Launch;

bool launch_prepare(const Kernel* kernel, const TVMFFIAny* values, size_t count, Launch* launch);
