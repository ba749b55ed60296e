#include "settings.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "../error.h"

enum { DECIMAL = 10 };

static const char* variable(const char* name, const char* otherwise) {
  const char* value = getenv(name);
  return value != NULL && value[0] != '\0' ? value : otherwise;
}

bool settings_read(Settings* settings) {
  const char* text = variable("FARM_GPU_INDEX", "0");
  char* end = NULL;
  long index = strtol(text, &end, DECIMAL);
  if (*end != '\0' || index < 0 || index > INT_MAX) {
    return fail("FARM_GPU_INDEX is \"%s\"; set it to a GPU's number, counted from 0.", text);
  }
  settings->index = (unsigned)index;
  settings->allow_cpu = strcmp(variable("FARM_ALLOW_CPU_OPENCL", "0"), "1") == 0;
  settings->library = variable("FARM_GPU_LIBRARY", NULL);
  return true;
}
