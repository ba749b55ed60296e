#include "error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

// Room for the start of a compiler's log, where the first error is.
enum { MESSAGE_BYTES = 8192 };

static _Thread_local char message[MESSAGE_BYTES];
static _Thread_local bool memory_blamed;

bool fail(const char* format, ...) {
  // Formatted aside, because an argument may be the previous message.
  char next[MESSAGE_BYTES];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(next, sizeof next, format, arguments);
  va_end(arguments);
  strcpy(message, next);
  return false;
}

const char* last_error(void) { return message; }

bool blame_memory(void) {
  memory_blamed = true;
  return false;
}

bool take_memory_blame(void) {
  bool blamed = memory_blamed;
  memory_blamed = false;
  return blamed;
}
