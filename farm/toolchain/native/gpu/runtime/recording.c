#include "recording.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "../error.h"
#include "driver.h"

static Recorded* first;
static Recorded** end = &first;
static bool is_open;
static void* graph;

static void drop(void) {
  if (graph != NULL) {
    driver_free_graph(graph);
  }
  while (first != NULL) {
    Recorded* next = first->next;
    free(first);
    first = next;
  }
  end = &first;
  graph = NULL;
  is_open = false;
}

void recording_begin(void) {
  drop();
  is_open = driver_has_graphs();
}

bool recording_is_open(void) { return is_open; }

bool recording_add(Module* module, Kernel* kernel, const Launch* launch) {
  size_t used = offsetof(Launch, arguments) + kernel->argument_count * sizeof(Argument);
  Recorded* added = malloc(offsetof(Recorded, launch) + used);
  if (added == NULL) {
    fail("the host has no memory left to record it");
    return blame_memory();
  }
  added->next = NULL;
  added->module = module;
  added->kernel = kernel;
  memcpy(&added->launch, launch, used);
  *end = added;
  end = &added->next;
  return true;
}

bool recording_interrupt(void) {
  if (!is_open) {
    return true;
  }
  bool launched = true;
  for (Recorded* each = first; each != NULL && launched; each = each->next) {
    launched = driver_launch(each->module, each->kernel, &each->launch);
  }
  drop();
  return launched;
}

bool recording_end(void) {
  if (is_open && first != NULL) {
    graph = driver_make_graph(first);
  }
  if (graph == NULL) {
    return recording_interrupt();
  }
  is_open = false;
  return recording_replay();
}

bool recording_has_graph(void) { return graph != NULL; }

bool recording_replay(void) {
  return graph != NULL ? driver_launch_graph(graph)
                       : fail("there is no recorded call to replay, or its memory has been released");
}

static bool points_into(const Recorded* recorded, const void* buffer, size_t size) {
  for (size_t i = 0; i < recorded->kernel->argument_count; i++) {
    if (recorded->kernel->arguments[i] == ARGUMENT_POINTER &&
        (uintptr_t)recorded->launch.arguments[i].value.pointer - (uintptr_t)buffer < size) {
      return true;
    }
  }
  return false;
}

// A release has nowhere to report a failed launch. CUDA reports it again at the next wait.
static void give_up(void) {
  recording_interrupt();
  drop();
}

void recording_forget_buffer(const void* buffer, size_t size) {
  for (const Recorded* each = first; each != NULL; each = each->next) {
    if (points_into(each, buffer, size)) {
      give_up();
      return;
    }
  }
}

void recording_forget_module(const Module* module) {
  for (const Recorded* each = first; each != NULL; each = each->next) {
    if (each->module == module) {
      give_up();
      return;
    }
  }
}
