// Runs a launch block by block. Each thread is a fibre, which runs until it must wait for others.
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

#include "emulation.h"

enum { STACK_BYTES = 256 * 1024, MESSAGE_BYTES = 512 };

typedef enum { READY, AT_BARRIER, AT_WARP_BARRIER, DONE } State;

typedef struct {
  jmp_buf resume;
  bool exists;
  State state;
  unsigned mask;
  uint64_t given;
  Index index;
} Thread;

Index threadIdx, blockIdx, blockDim, gridDim;

static Thread threads[BLOCK_THREADS];
static unsigned count, current;
static jmp_buf scheduler;
static Entry entry;
static void** arguments;
static char fault[MESSAGE_BYTES];
static uint32_t now, block_met, warp_met[BLOCK_THREADS / WARP_THREADS];

static void wait_as(State state) {
  threads[current].state = state;
  if (_setjmp(threads[current].resume) == 0) {
    _longjmp(scheduler, 1);
  }
}

// Fibres are kept between blocks, since starting one takes a system call.
static void work(void) {
  for (;;) {
    entry(arguments);
    wait_as(DONE);
  }
}

static void run(unsigned number) {
  static char* stacks[BLOCK_THREADS];
  current = number;
  threadIdx = threads[number].index;
  if (_setjmp(scheduler) != 0) {
    return;
  }
  if (threads[number].exists) {
    _longjmp(threads[number].resume, 1);
  }
  static ucontext_t start;
  getcontext(&start);
  stacks[number] = stacks[number] != NULL ? stacks[number] : malloc(STACK_BYTES);
  start.uc_stack = (stack_t){.ss_sp = stacks[number], .ss_size = STACK_BYTES};
  makecontext(&start, work, 0);
  threads[number].exists = true;
  setcontext(&start);
}

void emulate_fault(const char* format, ...) {
  int used = snprintf(fault, sizeof fault, "thread %u of block %u,%u,%u ", current, blockIdx.x, blockIdx.y,
                      blockIdx.z);
  va_list values;
  va_start(values, format);
  vsnprintf(fault + used, sizeof fault - (size_t)used, format, values);
  va_end(values);
  _longjmp(scheduler, 1);
}

unsigned emulate_thread(void) { return current; }
uint32_t emulate_now(void) { return now; }
void emulate_barrier(void) { wait_as(AT_BARRIER); }

bool emulate_ordered_after(unsigned thread, uint32_t time) {
  unsigned warp = current / WARP_THREADS;
  return thread == current || time < block_met || (thread / WARP_THREADS == warp && time < warp_met[warp]);
}

void emulate_warp_barrier(unsigned mask) {
  if ((mask >> current % WARP_THREADS & 1) == 0) {
    emulate_fault("is not in the mask %08x that it synchronises", mask);
  }
  threads[current].mask = mask;
  wait_as(AT_WARP_BARRIER);
}

// Those that go on to the same point: a mask of 0 waits for whoever of the warp can still run.
unsigned emulate_active_mask(void) {
  threads[current].mask = 0;
  wait_as(AT_WARP_BARRIER);
  return threads[current].mask;
}

uint64_t emulate_exchange(unsigned mask, uint64_t value, unsigned from) {
  threads[current].given = value;
  emulate_warp_barrier(mask);
  unsigned source = current / WARP_THREADS * WARP_THREADS + from;
  // CUDA leaves the value of an absent lane undefined. As a float, this one is NaN.
  uint64_t got = source < count && (mask >> from & 1) ? threads[source].given : UINT64_MAX;
  emulate_warp_barrier(mask);
  return got;
}

static unsigned lanes_that(unsigned first, State state, const unsigned* mask) {
  unsigned lanes = 0;
  for (unsigned lane = 0; lane < WARP_THREADS; lane++) {
    const Thread* thread = &threads[first + lane];
    State is = first + lane < count ? thread->state : DONE;
    lanes |= (unsigned)(is == state && (mask == NULL || thread->mask == *mask)) << lane;
  }
  return lanes;
}

static bool release_in_warp(unsigned first) {
  for (unsigned number = first; number < first + WARP_THREADS && number < count; number++) {
    if (threads[number].state != AT_WARP_BARRIER) {
      continue;
    }
    unsigned mask = threads[number].mask;
    unsigned arrived = lanes_that(first, AT_WARP_BARRIER, &mask);
    if ((mask & ~arrived & ~lanes_that(first, DONE, NULL)) != 0) {
      continue;
    }
    for (unsigned lane = 0; lane < WARP_THREADS; lane++) {
      if (arrived >> lane & 1) {
        threads[first + lane].state = READY;
        threads[first + lane].mask = arrived;
      }
    }
    if (mask != 0) {
      warp_met[first / WARP_THREADS] = ++now;
    }
    return true;
  }
  return false;
}

static void run_warp(unsigned first) {
  do {
    for (unsigned number = first; number < first + WARP_THREADS && number < count && !fault[0]; number++) {
      if (threads[number].state == READY) {
        run(number);
      }
    }
  } while (!fault[0] && release_in_warp(first));
}

static void run_block(void) {
  for (unsigned number = 0; number < count; number++) {
    threads[number].state = READY;
  }
  for (bool waiting = true; waiting && !fault[0];) {
    block_met = ++now;
    for (unsigned first = 0; first < count; first += WARP_THREADS) {
      run_warp(first);
    }
    waiting = false;
    for (unsigned number = 0; number < count && !fault[0]; number++) {
      if (threads[number].state == AT_WARP_BARRIER) {
        snprintf(fault, sizeof fault, "thread %u waits for lanes of its warp that never come", number);
      } else if (threads[number].state == AT_BARRIER) {
        threads[number].state = READY;
        waiting = true;
      }
    }
  }
}

const char* emulate_launch(Entry kernel, void** values, Index grid, Index block, size_t shared_bytes) {
  entry = kernel;
  arguments = values;
  gridDim = grid;
  blockDim = block;
  count = block.x * block.y * block.z;
  for (unsigned number = 0; number < count; number++) {
    threads[number].index = (Index){number % block.x, number / block.x % block.y, number / block.x / block.y};
  }
  for (size_t number = 0; number < (size_t)grid.x * grid.y * grid.z && !fault[0]; number++) {
    blockIdx = (Index){number % grid.x, number / grid.x % grid.y, number / grid.x / grid.y};
    emulate_new_block(shared_bytes);
    run_block();
  }
  return fault[0] ? fault : NULL;
}
