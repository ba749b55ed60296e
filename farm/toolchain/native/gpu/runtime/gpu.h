// The one GPU of this process, safe to call from any thread. The driver is first touched by the first
// call here, never on load: OpenCL and CUDA do not survive a fork, and an idle agent should hold no GPU.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "../discovery/device.h"
#include "launch.h"
#include "module.h"

typedef struct {
  void* data;
  size_t offset;
  bool on_gpu;
} Place;

const Facts* gpu_facts(void);

void* gpu_allocate(size_t size);
void gpu_free(void* buffer);
void* gpu_borrow(size_t size);
void gpu_give_back(void* buffer);
uint64_t gpu_peak_memory(void);
bool gpu_copy(Place to, Place from, size_t size);

bool gpu_launch(Module* module, Kernel* kernel, const TVMFFIAny* values, size_t count);
void gpu_unload(Module* module);
bool gpu_wait(void);

// See recording.h.
bool gpu_begin_recording(void);
bool gpu_end_recording(bool* has_graph);
bool gpu_replay(void);
