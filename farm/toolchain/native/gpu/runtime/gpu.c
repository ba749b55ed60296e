#include "gpu.h"

#include <inttypes.h>
#include <pthread.h>

#include "../error.h"
#include "driver.h"
#include "memory.h"
#include "recording.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Facts facts;
static bool found;
static unsigned queued_launches;

// Takes the lock even when it fails, so that every caller ends with `leave`.
static bool enter(void) {
  pthread_mutex_lock(&lock);
  if (!found) {
    Settings settings;
    found = settings_read(&settings) && device_find(&settings, &facts);
  }
  return found && driver_enter();
}

static void leave(void) { pthread_mutex_unlock(&lock); }

// A driver that allocates lazily runs out of memory in a copy or a launch.
static bool explained(bool succeeded) {
  if (!succeeded && driver_ran_out_of_memory()) {
    fail("out of memory: this job holds %" PRIu64 " bytes, and %s has %" PRIu64 " bytes (%s)",
         memory_held(), facts.name, facts.memory_bytes, last_error());
    blame_memory();
  }
  return succeeded;
}

uint64_t gpu_peak_memory(void) { return memory_peak(); }

static bool wait_for_queue(void) {
  queued_launches = 0;
  return explained(recording_interrupt() && driver_wait());
}

static bool count_launch(void) {
  queued_launches++;
  return queued_launches < MAX_QUEUED_LAUNCHES || wait_for_queue();
}

const Facts* gpu_facts(void) {
  bool ready = enter();
  leave();
  return ready ? &facts : NULL;
}

void* gpu_allocate(size_t size) {
  void* buffer = enter() ? memory_allocate(&facts, size) : NULL;
  leave();
  return buffer;
}

void gpu_free(void* buffer) {
  if (enter()) {
    memory_free(buffer);
  }
  leave();
}

void* gpu_borrow(size_t size) {
  void* buffer = enter() ? memory_borrow(&facts, size) : NULL;
  leave();
  return buffer;
}

void gpu_give_back(void* buffer) {
  if (enter()) {
    memory_give_back(buffer);
  }
  leave();
}

static bool copy(Place to, Place from, size_t size) {
  if (size == 0) {
    return true;
  }
  if (!from.on_gpu) {
    return driver_write(to.data, to.offset, (char*)from.data + from.offset, size);
  }
  if (!to.on_gpu) {
    return driver_read((char*)to.data + to.offset, from.data, from.offset, size);
  }
  return driver_copy(to.data, to.offset, from.data, from.offset, size);
}

bool gpu_copy(Place to, Place from, size_t size) {
  bool copied = enter() && explained(recording_interrupt() && copy(to, from, size));
  leave();
  return copied;
}

static bool queue_launch(Module* module, Kernel* kernel, Launch* launch) {
  if (launch->threads_per_block > facts.max_threads_per_block) {
    return fail("kernel %s has work groups of %zu threads, but %s allows %" PRIu64
                "; compile it with that max_threads_per_block",
                kernel->name, launch->threads_per_block, facts.name, facts.max_threads_per_block);
  }
  if (recording_is_open()) {
    return recording_add(module, kernel, launch);
  }
  if (!driver_launch(module, kernel, launch)) {
    fail("kernel %s: %s", kernel->name, last_error());
    return explained(false);
  }
  return count_launch();
}

bool gpu_launch(Module* module, Kernel* kernel, const TVMFFIAny* values, size_t count) {
  Launch launch;
  if (!launch_prepare(kernel, values, count, &launch)) {
    return false;
  }
  bool launched = enter() && queue_launch(module, kernel, &launch);
  leave();
  return launched;
}

void gpu_unload(Module* module) {
  pthread_mutex_lock(&lock);
  // A module that never ran must not start the driver just to be dropped.
  if (found && driver_enter()) {
    recording_forget_module(module);
    driver_unload(module);
  }
  leave();
}

bool gpu_wait(void) {
  bool finished = enter() && wait_for_queue();
  leave();
  return finished;
}

bool gpu_begin_recording(void) {
  bool ready = enter() && recording_interrupt();
  if (ready) {
    recording_begin();
  }
  leave();
  return ready;
}

bool gpu_end_recording(bool* has_graph) {
  bool launched = enter() && explained(recording_end());
  *has_graph = recording_has_graph();
  leave();
  return launched;
}

bool gpu_replay(void) {
  bool launched = enter() && explained(recording_replay()) && count_launch();
  leave();
  return launched;
}
