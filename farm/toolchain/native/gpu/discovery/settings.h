// Which GPU to use. farm/devices/gpu.py puts the inventory's choice into the environment.
#pragma once

#include <stdbool.h>

typedef struct {
  unsigned index;
  bool allow_cpu;
  const char* library;  // The only driver library to try, or NULL for the usual names.
} Settings;

bool settings_read(Settings* settings);
