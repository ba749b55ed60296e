// Using the GPU that device_find chose. Each back end implements this; gpu.c calls it, one thread at a
// time. All work goes through one queue, in order.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "launch.h"
#include "module.h"
#include "recording.h"

// TVM's time_evaluator queues tiny kernels without limit, and a driver keeps memory for each. So gpu.c
// waits after this many.
enum { MAX_QUEUED_LAUNCHES = 4096 };

// Comes before every other call, because a driver may keep its context for each thread.
bool driver_enter(void);

// Whether the latest call that failed did so for lack of memory.
bool driver_ran_out_of_memory(void);

void* driver_allocate(size_t size);
void driver_free(void* buffer);

// The host's memory is free for other use when these two return.
bool driver_write(void* buffer, size_t offset, const void* host, size_t size);
bool driver_read(void* host, void* buffer, size_t offset, size_t size);
bool driver_copy(void* to, size_t to_offset, void* from, size_t from_offset, size_t size);

// Loads the kernel on its first launch.
bool driver_launch(Module* module, Kernel* kernel, Launch* launch);
void driver_unload(Module* module);

bool driver_wait(void);

// A graph is a list of launches that is launched as one. Making it launches nothing.
bool driver_has_graphs(void);
void* driver_make_graph(Recorded* first);
bool driver_launch_graph(void* graph);
void driver_free_graph(void* graph);
