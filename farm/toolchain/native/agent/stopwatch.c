/* Time by function name, taken inside a running model. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "agent.h"

static void fail_for_memory(void) {
  note_out_of_memory();
  fail("out of memory for the profile");
}

typedef struct {
  char* name;
  double seconds;
} Total;

static Total* totals;
static size_t count;
static double started;

void start_stopwatch(void) { started = now(); }

void stop_stopwatch(const char* name, size_t length) {
  double seconds = now() - started;
  for (size_t i = 0; i < count; i++) {
    if (strncmp(totals[i].name, name, length) == 0 && totals[i].name[length] == '\0') {
      totals[i].seconds += seconds;
      return;
    }
  }
  totals = realloc(totals, (count + 1) * sizeof *totals);
  char* copy = strndup(name, length);
  if (totals == NULL || copy == NULL) fail_for_memory();
  totals[count++] = (Total){copy, seconds};
}

char* read_stopwatch(void) {
  char* text;
  size_t size;
  FILE* stream = open_memstream(&text, &size);
  if (stream == NULL) fail_for_memory();
  for (size_t i = 0; i < count; i++) {
    fprintf(stream, "%.9f %s\n", totals[i].seconds, totals[i].name);
    totals[i].seconds = 0;
  }
  if (fclose(stream) != 0) fail_for_memory();
  return text;
}
