// What the stand-in for libcuda offers to kernels that were compiled for the host (tests/gpu/emulator).
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { WARP_THREADS = 32, BLOCK_THREADS = 1024 };

typedef struct {
  unsigned x, y, z;
} Index;

extern Index threadIdx, blockIdx, blockDim, gridDim;

// threads.c
typedef void (*Entry)(void** arguments);
// NULL, or why the launch was stopped.
const char* emulate_launch(Entry entry, void** arguments, Index grid, Index block, size_t shared_bytes);
__attribute__((noreturn, format(printf, 1, 2))) void emulate_fault(const char* format, ...);
void emulate_barrier(void);
void emulate_warp_barrier(unsigned mask);
unsigned emulate_active_mask(void);
unsigned emulate_thread(void);
// Each thread of the mask gives a value, and gets the one that lane `from` gave.
uint64_t emulate_exchange(unsigned mask, uint64_t value, unsigned from);

// Counts barriers. An access is ordered after another if a barrier of both threads lies between them.
uint32_t emulate_now(void);
bool emulate_ordered_after(unsigned thread, uint32_t time);

// memory.c
void* emulate_allocate(size_t size);
void emulate_free(void* buffer);
bool emulate_holds(const void* start, size_t size);
// A block's shared array of this number. 0 is the dynamic one, whose size the launch gives.
void* emulate_shared(unsigned number, size_t size);
void emulate_new_block(size_t dynamic_bytes);
void emulate_access(const void* address, size_t size, bool writes);

#ifdef __cplusplus
}
#endif
