// What both stand-in drivers share. They check calls, and write them to the file that STANDIN_LOG
// names. STANDIN_FAIL="function:status" makes that function fail.
#pragma once

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static inline const char* setting(const char* name, const char* otherwise) {
  const char* value = getenv(name);
  return value != NULL ? value : otherwise;
}

static inline size_t memory_bytes(void) { return (size_t)atoll(setting("STANDIN_MEMORY", "1073741824")); }

__attribute__((format(printf, 1, 2))) static inline void record(const char* format, ...) {
  static FILE* log;
  if (log == NULL) {
    log = fopen(setting("STANDIN_LOG", "/dev/null"), "a");
  }
  if (log == NULL) {
    abort();
  }
  va_list arguments;
  va_start(arguments, format);
  vfprintf(log, format, arguments);
  va_end(arguments);
  fflush(log);
}

// Zero, which is success in both APIs, unless this function is to fail.
static inline int planned_status(const char* function) {
  const char* plan = setting("STANDIN_FAIL", "");
  size_t length = strlen(function);
  return strncmp(plan, function, length) == 0 && plan[length] == ':' ? atoi(plan + length + 1) : 0;
}
