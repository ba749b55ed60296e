#include "memory.h"

#include <inttypes.h>
#include <stdlib.h>

#include "../error.h"
#include "driver.h"
#include "recording.h"

typedef struct Block {
  struct Block* next;
  void* buffer;
  size_t size;
  bool pooled;
} Block;

static Block* blocks;
static uint64_t held, most_held;

static Block** link_to(const void* buffer) {
  Block** link = &blocks;
  while (*link != NULL && (*link)->buffer != buffer) {
    link = &(*link)->next;
  }
  return link;
}

static void release(Block** link) {
  Block* block = *link;
  *link = block->next;
  held -= block->size;
  recording_forget_buffer(block->buffer, block->size);
  driver_free(block->buffer);
  free(block);
}

// Whether that freed anything.
static bool empty_pool(void) {
  uint64_t before = held;
  Block** link = &blocks;
  while (*link != NULL) {
    if ((*link)->pooled) {
      release(link);
    } else {
      link = &(*link)->next;
    }
  }
  return held < before;
}

static void* ask_driver(const Facts* facts, size_t size) {
  // OpenCL drivers hand out more than they have, and fail or get the process killed on first use.
  bool fits = size <= facts->memory_bytes - held;
  void* buffer = fits ? driver_allocate(size) : NULL;
  if (buffer == NULL && (!fits || driver_ran_out_of_memory())) {
    fail("out of memory: %zu bytes were asked of %s, which has %" PRIu64 " bytes, %" PRIu64
         " of them already held by this job",
         size, facts->name, facts->memory_bytes, held);
    blame_memory();
  }
  return buffer;
}

void* memory_allocate(const Facts* facts, size_t size) {
  if (size > facts->max_allocation_bytes) {
    fail("out of memory: one buffer of %zu bytes was asked of %s, which allows at most %" PRIu64 " bytes",
         size, facts->name, facts->max_allocation_bytes);
    blame_memory();
    return NULL;
  }
  Block* block = calloc(1, sizeof *block);
  if (block == NULL) {
    fail("the host has no memory left to keep track of a GPU buffer");
    blame_memory();
    return NULL;
  }
  // A tensor may be empty, but a driver's buffer may not.
  block->size = size > 0 ? size : 1;
  block->buffer = ask_driver(facts, block->size);
  if (block->buffer == NULL && empty_pool()) {
    take_memory_blame();
    block->buffer = ask_driver(facts, block->size);
  }
  if (block->buffer == NULL) {
    free(block);
    return NULL;
  }
  block->next = blocks;
  blocks = block;
  held += block->size;
  most_held = held > most_held ? held : most_held;
  return block->buffer;
}

void memory_free(void* buffer) {
  Block** link = link_to(buffer);
  if (*link != NULL) {
    release(link);
  }
}

void* memory_borrow(const Facts* facts, size_t size) {
  Block* best = NULL;
  for (Block* block = blocks; block != NULL; block = block->next) {
    if (block->pooled && block->size >= size && (best == NULL || block->size < best->size)) {
      best = block;
    }
  }
  if (best == NULL) {
    return memory_allocate(facts, size);
  }
  best->pooled = false;
  return best->buffer;
}

// Kernels that use it may still be queued, but the next borrower's are queued behind them.
void memory_give_back(void* buffer) {
  Block* block = *link_to(buffer);
  if (block != NULL) {
    block->pooled = true;
  }
}

uint64_t memory_held(void) { return held; }
uint64_t memory_peak(void) { return most_held; }
