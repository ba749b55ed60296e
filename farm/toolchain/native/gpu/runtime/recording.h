// Turns the launches of one call of a model into a graph, which the driver then launches as one.
// gpu.c calls these with its lock held.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "launch.h"
#include "module.h"

typedef struct Recorded {
  struct Recorded* next;
  Module* module;
  Kernel* kernel;
  Launch launch;  // Cut off after the kernel's own arguments.
} Recorded;

// Drops any earlier graph. From here on launches are only noted, if the driver has graphs.
void recording_begin(void);
bool recording_is_open(void);
bool recording_add(Module* module, Kernel* kernel, const Launch* launch);

// Launches what was noted, and gives up the graph: a call that copies or waits may depend on its data.
bool recording_interrupt(void);

// Launches what was noted, as a graph if `recording_has_graph` afterwards.
bool recording_end(void);
bool recording_has_graph(void);
bool recording_replay(void);

// Each gives up a graph that would use what is about to be released.
void recording_forget_buffer(const void* buffer, size_t size);
void recording_forget_module(const Module* module);
