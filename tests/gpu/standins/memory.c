// The emulated GPU's memory, and the check of each load and store that a kernel makes.
//
// Every buffer and shared array lies alone in the middle of a slot of 4 GiB, so an address says which one
// it belongs to, however far out of bounds it is.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "emulation.h"

enum { SLOT_BITS = 32, SHARED_ARRAYS = 64, SLOTS = 4096, LARGEST_SHARED = 256 * 1024, NOBODY = 0xffff };
static const size_t MIDDLE = (size_t)1 << (SLOT_BITS - 1);

typedef struct {
  uint16_t thread;
  uint32_t time;
} Access;

// Of one byte of shared memory. Two readers are enough to find that there was another than the writer.
typedef struct {
  Access written, read, read_before;
} History;

static char* arena;
static size_t sizes[SLOTS];
static size_t slots_used = SHARED_ARRAYS;
static History* histories[SHARED_ARRAYS];

static char* start_of(size_t slot) {
  if (arena == NULL) {
    arena = mmap(NULL, (size_t)SLOTS << SLOT_BITS, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  }
  return arena + (slot << SLOT_BITS) + MIDDLE;
}

static size_t slot_of(const void* address) { return ((uintptr_t)address - (uintptr_t)arena) >> SLOT_BITS; }

// A slot is never used again, so that an address names one buffer for good. New memory reads as NaN.
void* emulate_allocate(size_t size) {
  if (slots_used == SLOTS || size > MIDDLE || mprotect(start_of(slots_used), size, PROT_READ | PROT_WRITE) != 0) {
    return NULL;
  }
  sizes[slots_used] = size;
  return memset(start_of(slots_used++), 0xff, size);
}

void emulate_free(void* buffer) {
  madvise(buffer, sizes[slot_of(buffer)], MADV_DONTNEED);
  sizes[slot_of(buffer)] = 0;
}

bool emulate_holds(const void* start, size_t size) {
  size_t slot = slot_of(start);
  size_t offset = (uintptr_t)start - (uintptr_t)start_of(slot % SLOTS);
  return slot < SLOTS && offset < sizes[slot] && size <= sizes[slot] - offset;
}

static void open_shared(unsigned number, size_t size) {
  if (histories[number] == NULL) {
    histories[number] = malloc(LARGEST_SHARED * sizeof(History));
    mprotect(start_of(number), LARGEST_SHARED, PROT_READ | PROT_WRITE);
  }
  sizes[number] = size;
  memset(histories[number], 0xff, size * sizeof(History));
}

void emulate_new_block(size_t dynamic_bytes) {
  memset(sizes, 0, SHARED_ARRAYS * sizeof *sizes);
  open_shared(0, dynamic_bytes);
}

void* emulate_shared(unsigned number, size_t size) {
  if (number >= SHARED_ARRAYS || size > LARGEST_SHARED) {
    emulate_fault("has more shared memory than the emulator");
  }
  if (number > 0 && sizes[number] == 0) {
    open_shared(number, size);
  }
  return start_of(number);
}

static void require_after(Access earlier, const char* doing, const char* did) {
  if (earlier.thread != NOBODY && !emulate_ordered_after(earlier.thread, earlier.time)) {
    emulate_fault("%s shared memory that thread %u %s, with no barrier between", doing, earlier.thread, did);
  }
}

static void note_shared(History* history, Access access, bool writes) {
  require_after(history->written, writes ? "writes" : "reads", "wrote");
  if (writes) {
    require_after(history->read, "writes", "read");
    require_after(history->read_before, "writes", "read");
    history->written = access;
    return;
  }
  if (history->written.thread == NOBODY) {
    emulate_fault("reads shared memory that nothing wrote");
  }
  if (history->read.thread != access.thread) {
    history->read_before = history->read;
  }
  history->read = access;
}

void emulate_access(const void* address, size_t size, bool writes) {
  size_t slot = slot_of(address);
  if (slot >= SLOTS) {  // A thread's own variables.
    return;
  }
  ptrdiff_t offset = (const char*)address - start_of(slot);
  if (!emulate_holds(address, size)) {
    emulate_fault("%s out of bounds: %zu bytes at %td of a %s of %zu", writes ? "writes" : "reads", size, offset,
                  slot < SHARED_ARRAYS ? "shared array" : "buffer", sizes[slot]);
  }
  if (((uintptr_t)address & (size - 1)) != 0) {
    emulate_fault("makes a misaligned access of %zu bytes at %td", size, offset);
  }
  if (slot < SHARED_ARRAYS) {
    Access access = {(uint16_t)emulate_thread(), emulate_now()};
    // Kernels use nothing narrower than a half on part of what another access covers.
    for (size_t at = 0; at < size; at += 2) {
      note_shared(&histories[slot][(size_t)offset + at], access, writes);
    }
  }
}

// What clang's -fsanitize-coverage=trace-loads,trace-stores calls.
#define TRACE(size)                                                                         \
  void __sanitizer_cov_load##size(void* address) { emulate_access(address, size, false); } \
  void __sanitizer_cov_store##size(void* address) { emulate_access(address, size, true); }
TRACE(1)
TRACE(2)
TRACE(4)
TRACE(8)
TRACE(16)
