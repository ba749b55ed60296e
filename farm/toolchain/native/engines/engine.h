/* Another runtime as a library of TVM-FFI functions, so that it is loaded, verified and timed as a kernel is.
 *
 * `entry.c` is linked with one runtime's file. That opens the runtime's library when it is needed and declares
 * the few functions that it calls, so building needs neither the library nor its headers. */
#ifndef FARM_ENGINE_H
#define FARM_ENGINE_H

#include <dlpack/dlpack.h>
#include <stdbool.h>
#include <stddef.h>

enum { MOST_SETTINGS = 256 };

typedef struct {
  const char* key;
  const char* value;
} Setting;

typedef struct {
  const char* path;
  const char* libraries; /* The runtime's folder. */
  const char* threads;
  int inputs; /* The arguments after these are the outputs. */
  int setting_count;
  Setting settings[MOST_SETTINGS];
} Model;

/* Each runtime's. Whatever returns false has called `fail`. */
bool engine_open(const Model* model);
bool engine_bind(const Model* model, const DLTensor* tensors, int count);
bool engine_run(void);
const char* engine_version(void); /* Empty where only the farm's own copy is ever loaded. */

/* entry.c */
bool fail(const char* format, ...) __attribute__((format(printf, 1, 2)));
bool fail_for_memory(void);
bool open_library(const Model* model, const char* pattern);
void* library_function(const char* name);
size_t size_of(const DLTensor* tensor);
/* Fails unless the runtime gave output `number` the shape of the tensor that was made for it. */
bool has_shape(const DLTensor* output, int number, int rank, const int64_t* sizes);

/* For a list of X(result, name, parameters), in a struct called `api`. */
#define DECLARE(result, name, parameters) result(*name) parameters;
#define LOOK_UP(result, name, parameters) \
  if ((api.name = library_function(#name)) == NULL) return false;

#endif
