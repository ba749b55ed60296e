// A function that fails returns false or NULL, and leaves its reason here for the calling thread.
#pragma once

#include <stdbool.h>

// Always returns false, so that a caller can write `return fail(...)`.
bool fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

const char* last_error(void);

// Marks the failure that was just described as a lack of memory, on the GPU or the host. Returns false.
bool blame_memory(void);

// Whether the failure that is being reported was so marked. Asking takes the mark off.
bool take_memory_blame(void);
