// Compiled programs, kept in the folder FARM_GPU_CACHE. Arm's driver keeps none, and each timing is a new
// process. Whatever goes wrong here only costs a compile.
#pragma once

#include "opencl_api.h"

// Built and ready, or NULL.
cl_program cache_find(cl_context context, const char* source, size_t size);

// Call it after clCreateKernel: some drivers generate the machine code only then.
void cache_keep(cl_program program, const char* source, size_t size);
