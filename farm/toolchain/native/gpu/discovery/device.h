// Finding the GPU. Each back end implements this once, for both the plug-in and farm-gpu.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "settings.h"

enum { FACT_BYTES = 256 };

typedef struct {
  char name[FACT_BYTES];
  char vendor[FACT_BYTES];
  char driver[FACT_BYTES];
  char compute_capability[FACT_BYTES];  // Empty for OpenCL.
  uint64_t memory_bytes;
  uint64_t max_allocation_bytes;
  uint64_t max_threads_per_block;
  uint64_t max_shared_memory_bytes;
  uint64_t compute_units;
  uint64_t warp_size;
  bool float16;
  bool float64;
  bool is_cpu;
} Facts;

// TVM's name for this kind of device.
extern const char DEVICE_KIND[];

// Loads the driver and chooses the GPU. The error is one sentence, with the fix.
bool device_find(const Settings* settings, Facts* facts);
