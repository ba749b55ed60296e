/* Pinning. TVM's own picks cores by frequency and cannot be given a list, so it is switched off. */
#include <dirent.h>
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <time.h>
#include <unistd.h>

#include "agent.h"

static int chosen[CPU_SETSIZE];
static int chosen_count;

void confine_to_cores(const char* cores) {
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const char* next = cores; *next != '\0' && chosen_count < CPU_SETSIZE;) {
    char* end;
    long core = strtol(next, &end, 10);
    if (end == next || core < 0 || core >= CPU_SETSIZE) fail("bad list of cores: %s", cores);
    chosen[chosen_count++] = (int)core;
    CPU_SET(core, &set);
    next = *end == ',' ? end + 1 : end;
  }
  if (chosen_count > 0 && sched_setaffinity(0, sizeof set, &set) != 0) {
    fail("cannot pin to cores %s: %s", cores, strerror(errno));
  }
}

/* Gives up all but the first `count` of them. */
int keep_cores(int count) {
  if (count >= chosen_count) return 0;
  chosen_count = count;
  cpu_set_t set;
  CPU_ZERO(&set);
  for (int i = 0; i < count; i++) CPU_SET(chosen[i], &set);
  return sched_setaffinity(0, sizeof set, &set);
}

static int is_thread(const struct dirent* entry) { return entry->d_name[0] != '.'; }

/* One core each, for the threads that exist by now. Two spinning workers on one core would
 * otherwise double a timing until the scheduler parts them. */
int pin_threads(void) {
  struct dirent** threads;
  int count = scandir("/proc/self/task", &threads, is_thread, versionsort);
  if (count < 0) return -1;
  int status = 0;
  for (int i = 0; i < count; i++) {
    if (count > 1 && count <= chosen_count) {
      cpu_set_t set;
      CPU_ZERO(&set);
      CPU_SET(chosen[i], &set);
      if (sched_setaffinity(atoi(threads[i]->d_name), sizeof set, &set) != 0 && errno != ESRCH) status = -1;
    }
    free(threads[i]);
  }
  free(threads);
  return status;
}

static double seconds_on(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

double used_cpu_seconds(void) { return seconds_on(CLOCK_PROCESS_CPUTIME_ID); }

/* A kernel that starts threads on each call is left free, for they would inherit its one core. Their
 * time stays on the process's clock after they have ended. */
int pin_lone_thread(int core) {
  double all_threads = used_cpu_seconds();
  if (all_threads > seconds_on(CLOCK_THREAD_CPUTIME_ID)) return -1;
  if (core < 0) core = sched_getcpu();
  if (core < 0 || core >= CPU_SETSIZE) return -1;
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(core, &set);
  return sched_setaffinity(0, sizeof set, &set) == 0 ? core : -1;
}

#ifdef __aarch64__
/* Linux's names for the bits of AT_HWCAP and AT_HWCAP2, from bit 0. */
static const char kFeatures[] =
    "fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm jscvt fcma lrcpc "
    "dcpop sha3 sm3 sm4 asimddp sha512 sve asimdfhm dit uscat ilrcpc flagm ssbs sb paca pacg";
static const char kFeatures2[] =
    "dcpodp sve2 sveaes svepmull svebitperm svesha3 svesm4 flagm2 frint svei8mm svef32mm svef64mm "
    "svebf16 i8mm bf16";
enum { HAS_CPUID = 1 << 11, IMPLEMENTER_SHIFT = 24, PART_SHIFT = 4, PART_MASK = 0xfff };

static void print_features(const char* names, unsigned long bits) {
  for (; *names != '\0'; bits >>= 1) {
    int length = (int)strcspn(names, " ");
    if (bits & 1) printf(" %.*s", length, names);
    names += length + (names[length] == ' ');
  }
}

static void describe_core(void) {
  printf("Features\t:");
  print_features(kFeatures, getauxval(AT_HWCAP));
  print_features(kFeatures2, getauxval(AT_HWCAP2));
  printf("\n");
  if (getauxval(AT_HWCAP) & HAS_CPUID) {
    unsigned long identity;
    __asm__("mrs %0, MIDR_EL1" : "=r"(identity));
    printf("CPU implementer\t: 0x%02lx\n", identity >> IMPLEMENTER_SHIFT);
    printf("CPU part\t: 0x%03lx\n", (identity >> PART_SHIFT) & PART_MASK);
  }
}
#else
static void describe_core(void) {}
#endif

/* What /proc/cpuinfo would say. Under an emulator that file describes the host instead. */
void describe_cpu(void) {
  for (long core = 0; core < sysconf(_SC_NPROCESSORS_ONLN); core++) {
    printf("processor\t: %ld\n", core);
    describe_core();
    printf("\n");
  }
}
