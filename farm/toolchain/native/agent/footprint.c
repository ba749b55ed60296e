/* What the process costs: its time without the waits for the controller, and its memory. */
#include <fcntl.h>
#include <malloc.h>
#include <stdio.h>
#include <unistd.h>

#include "agent.h"
#include "ffi.h"

enum { LINE_SIZE = 256, KIBIBYTE = 1024 };

static double waited;

void count_as_waiting(double since) { waited += now() - since; }

static void forget_peak_memory(void) {
  static const char kResetPeak = '5';
  malloc_trim(0);
  /* Without this file, the peak includes the buffer that the tensors were read through. */
  int file = open("/proc/self/clear_refs", O_WRONLY | O_CLOEXEC);
  if (file < 0) return;
  (void)!write(file, &kResetPeak, sizeof kResetPeak);
  close(file);
}

static int64_t peak_memory(void) {
  FILE* status = fopen("/proc/self/status", "re");
  if (status == NULL) return 0;
  char line[LINE_SIZE];
  long long kibibytes = 0;
  while (kibibytes == 0 && fgets(line, sizeof line, status) != NULL) sscanf(line, "VmHWM: %lld", &kibibytes);
  fclose(status);
  return kibibytes * KIBIBYTE;
}

/* Returns two doubles: a clock that stands during waits, and the peak of resident bytes, 0 if unknown.
 * Its one argument tells whether a new peak starts here. */
static int footprint(void* self, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) {
  if (count != 1) return raise_error("footprint takes whether to reset the peak");
  double start = now();
  double found[] = {start - waited, (double)peak_memory()};
  if (arguments->v_int64) forget_peak_memory();
  count_as_waiting(start);
  return ffi.TVMFFIBytesFromByteArray(&(TVMFFIByteArray){(const char*)found, sizeof found}, result);
}

void publish_footprint(void) { publish("farm.footprint", footprint); }
