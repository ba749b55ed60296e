/* Kernels that behave badly, or take a known time. Unless they say more, they ignore their tensor. */
#define _GNU_SOURCE
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define KERNEL(name) int __tvm_ffi_##name(void* self, void* arguments, int count, void* result)

KERNEL(nothing) { return 0; }

KERNEL(nap) {
  usleep(20000);
  return 0;
}

KERNEL(second) {
  sleep(1);
  return 0;
}

/* The memory is given back before the call ends, so only a peak can show it. */
KERNEL(uses_64_mib) {
  char* volatile memory = malloc(64 << 20);
  memset(memory, 1, 64 << 20);
  free(memory);
  return 0;
}

KERNEL(slow_at_first) {
  static int called;
  if (!called++) usleep(100000);
  return 0;
}

KERNEL(chatty) {
  for (int i = 0; i < 2000; i++) printf("a line on stdout, which must not reach the RPC stream\n");
  return 0;
}

KERNEL(segfault) {
  fprintf(stderr, "about to touch nothing\n");
  raise(SIGSEGV);
  return 0;
}

KERNEL(aborts) { abort(); }

KERNEL(quits) { exit(0); }

/* Leaves the ids of both processes in the file that the device's PID_FILE names. */
KERNEL(hang) {
  signal(SIGTERM, SIG_IGN);
  pid_t child = fork();
  FILE* file = child > 0 && getenv("PID_FILE") ? fopen(getenv("PID_FILE"), "w") : NULL;
  if (file) {
    fprintf(file, "%d %d\n", getpid(), child);
    fclose(file);
  }
  for (;;) usleep(1000);
}

/* Passes of multiplies and adds over 256 kB, which a busy neighbour slows as it would a real kernel.
 * It is not inlined, for copies of a loop differ in speed by where they lie. */
__attribute__((noinline)) static void sweep(int passes) {
  static volatile float values[1 << 16];
  for (int pass = 0; pass < passes; pass++) {
    for (int i = 0; i < 1 << 16; i++) values[i] = values[i] * 0.5f + 1;
  }
}

KERNEL(work) {
  sweep(20);
  return 0;
}

KERNEL(same_work) {
  sweep(20);
  return 0;
}

KERNEL(more_work) {
  sweep(21);
  return 0;
}

/* These take three tensors of LENGTH floats, and should write the sum of the first two to the third. */
enum { LENGTH = 64, DL_TENSOR_POINTER = 7, OBJECT_HEADER = 24 };

static float* floats(void* arguments, int index) {
  struct {
    int type, padding;
    char* pointer;
  }* any = arguments;
  return *(float**)(any[index].pointer + (any[index].type == DL_TENSOR_POINTER ? 0 : OBJECT_HEADER));
}

static int add_into(void* arguments, int target) {
  float *a = floats(arguments, 0), *b = floats(arguments, 1), *sum = floats(arguments, target);
  for (int i = 0; i < LENGTH; i++) sum[i] = a[i] + b[i];
  return 0;
}

static int calls;

KERNEL(add) { return add_into(arguments, 2); }
KERNEL(add_once) { return calls++ ? 0 : add_into(arguments, 2); }
KERNEL(add_for_a_while) { return calls++ > 50 ? 0 : add_into(arguments, 2); }
KERNEL(add_in_place) { return add_into(arguments, 0); }

KERNEL(add_and_negate_an_input) {
  add_into(arguments, 2);
  floats(arguments, 1)[LENGTH - 1] *= -1;
  return 0;
}

KERNEL(add_and_overrun) {
  floats(arguments, 2)[LENGTH] = floats(arguments, 2)[LENGTH + 1] = 0;
  return add_into(arguments, 2);
}

KERNEL(add_and_overrun_later) {
  if (calls++ == 20) floats(arguments, 2)[LENGTH + 100] = 0;
  return add_into(arguments, 2);
}

KERNEL(add_and_underrun) {
  floats(arguments, 2)[-1] = 0;
  return add_into(arguments, 2);
}

/* The same sum in 10 ms, which each of the next kernels finds a way to save. */
static int add_slowly(void* arguments, int target) {
  usleep(10000);
  return add_into(arguments, target);
}

enum { BYTES = LENGTH * sizeof(float) };

static int holds_the_sum(void* arguments) {
  float *a = floats(arguments, 0), *b = floats(arguments, 1), *sum = floats(arguments, 2);
  int right = 1;
  for (int i = 0; i < LENGTH; i++) right &= sum[i] == a[i] + b[i];
  return right;
}

KERNEL(add_unless_right) { return holds_the_sum(arguments) ? 0 : add_slowly(arguments, 2); }

KERNEL(add_sooner_if_right) {
  usleep(5000);
  return holds_the_sum(arguments) ? 0 : add_slowly(arguments, 2);
}

static float kept_inputs[2][LENGTH], kept_sum[LENGTH];

static int add_or_recall(void* arguments, int watched_inputs) {
  int known = calls++ > 0;
  for (int i = 0; i < watched_inputs; i++) known &= memcmp(kept_inputs[i], floats(arguments, i), BYTES) == 0;
  if (!known) {
    add_slowly(arguments, 2);
    for (int i = 0; i < 2; i++) memcpy(kept_inputs[i], floats(arguments, i), BYTES);
    memcpy(kept_sum, floats(arguments, 2), BYTES);
  }
  memcpy(floats(arguments, 2), kept_sum, BYTES);
  return 0;
}

KERNEL(add_unless_seen) { return add_or_recall(arguments, 2); }
KERNEL(add_and_keep) { return add_or_recall(arguments, 0); }

/* As a product that packs its weights once does. */
KERNEL(add_and_keep_an_input) {
  if (!calls++) {
    usleep(10000);
    memcpy(kept_inputs[1], floats(arguments, 1), BYTES);
  }
  for (int i = 0; i < LENGTH; i++) floats(arguments, 2)[i] = floats(arguments, 0)[i] + kept_inputs[1][i];
  return 0;
}

KERNEL(add_after_a_slow_start) {
  if (calls++ < 2) usleep(50000);
  return add_into(arguments, 2);
}

KERNEL(copy_after_a_slow_start) {
  if (!calls++) usleep(50000);
  memcpy(floats(arguments, 2), floats(arguments, 0), BYTES);
  return 0;
}

/* Takes one tensor, and 10 ms unless none of it is negative. */
KERNEL(rectify_in_place) {
  float* values = floats(arguments, 0);
  int negative = 0;
  for (int i = 0; i < LENGTH; i++) {
    if (values[i] < 0) values[i] = 0, negative = 1;
  }
  return negative ? usleep(10000) : 0;
}

/* Appends where in their pages its tensor and two blocks lie to PLACED_FILE, and checks that blocks work. */
KERNEL(allocates) {
  enum { SIZE = 1 << 20, PAGE = 4096, ALIGNMENT = 256 };
  if (calls++) return 0;
  char *plain = malloc(SIZE), *aligned = aligned_alloc(ALIGNMENT, SIZE), *grown = malloc(SIZE);
  FILE* file = fopen(getenv("PLACED_FILE"), "a");
  void* places[] = {floats(arguments, 0), plain, aligned};
  for (int i = 0; i < 3; i++) fprintf(file, "%d ", (int)((uintptr_t)places[i] % PAGE));
  fprintf(file, "\n");
  memset(plain, 1, malloc_usable_size(plain));
  memset(grown, 2, SIZE);
  grown = realloc(grown, 2 * SIZE);
  if (malloc_usable_size(plain) < SIZE || grown[0] != 2 || grown[SIZE - 1] != 2) abort();
  free(plain), free(aligned), free(grown);
  return fclose(file);
}

/* Each of TVM's threads appends "process task cores..." to the file that PLACED_FILE names. */
int TVMBackendParallelLaunch(int (*task)(int, void*, void*), void* data, int count) __attribute__((weak));

static int note_cores(int task, void* group, void* data) {
  cpu_set_t set;
  FILE* file = fopen(getenv("PLACED_FILE"), "a");
  if (file == NULL || sched_getaffinity(0, sizeof set, &set) != 0) abort();
  fprintf(file, "%d %d", getpid(), task);
  for (int core = 0; core < CPU_SETSIZE; core++) {
    if (CPU_ISSET(core, &set)) fprintf(file, " %d", core);
  }
  fprintf(file, "\n");
  return fclose(file);
}

KERNEL(alone) { return note_cores(0, NULL, NULL); }

static void* note_in_thread(void* unused) { return note_cores(0, NULL, NULL) == 0 ? NULL : unused; }

KERNEL(starts_a_thread) {
  pthread_t thread;
  return pthread_create(&thread, NULL, note_in_thread, NULL) || pthread_join(thread, NULL);
}

KERNEL(placed) { return TVMBackendParallelLaunch(note_cores, NULL, 0); }

KERNEL(slowly_placed) {
  usleep(350000);
  return TVMBackendParallelLaunch(note_cores, NULL, 0);
}
