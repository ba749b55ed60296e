// farm-gpu: prints the facts of the GPU that the plug-in would use, for farm/devices/gpu.py.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "discovery/device.h"
#include "error.h"

// Drivers print on stdout too (libmali's banner), so each line of ours is marked.
static void print_text(const char* key, const char* value) { printf("farm-gpu %s=%s\n", key, value); }

static void print_number(const char* key, uint64_t value) {
  printf("farm-gpu %s=%" PRIu64 "\n", key, value);
}

int main(void) {
  Settings settings;
  Facts facts = {0};
  if (!settings_read(&settings) || !device_find(&settings, &facts)) {
    fprintf(stderr, "%s\n", last_error());
    return EXIT_FAILURE;
  }
  // Ends a banner that lacks its own line end.
  printf("\n");
  print_text("name", facts.name);
  print_text("vendor", facts.vendor);
  print_text("driver", facts.driver);
  print_text("compute_capability", facts.compute_capability);
  print_number("memory_bytes", facts.memory_bytes);
  print_number("max_allocation_bytes", facts.max_allocation_bytes);
  print_number("max_threads_per_block", facts.max_threads_per_block);
  print_number("max_shared_memory_bytes", facts.max_shared_memory_bytes);
  print_number("compute_units", facts.compute_units);
  print_number("float16", facts.float16);
  print_number("float64", facts.float64);
  print_number("is_cpu", facts.is_cpu);
  return fflush(stdout) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
