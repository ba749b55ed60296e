/* onnxruntime. Its C API is one table that only grows, so a function is known by its place in it. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "engine.h"

typedef void* Status; /* NULL where all went well. */
typedef const char* const* Texts;

#define FUNCTIONS(X)                                                                               \
  X(2, const char*, GetErrorMessage, (Status))                                                     \
  X(3, Status, CreateEnv, (int, const char*, void**))                                              \
  X(6, Status, DisableTelemetryEvents, (void*))                                                    \
  X(7, Status, CreateSession, (void*, const char*, void*, void**))                                 \
  X(10, Status, CreateSessionOptions, (void**))                                                    \
  X(23, Status, SetSessionGraphOptimizationLevel, (void*, int))                                    \
  X(24, Status, SetIntraOpNumThreads, (void*, int))                                                \
  X(36, Status, SessionGetInputName, (void*, size_t, void*, char**))                               \
  X(37, Status, SessionGetOutputName, (void*, size_t, void*, char**))                              \
  X(49, Status, CreateTensorWithData, (void*, void*, size_t, const int64_t*, size_t, int, void**)) \
  X(68, Status, CreateMemoryInfo, (const char*, int, int, int, void**))                            \
  X(78, Status, GetDefaultAllocator, (void**))                                                     \
  X(96, void, ReleaseValue, (void*))                                                               \
  X(130, Status, AddSessionConfigEntry, (void*, const char*, const char*))                         \
  X(133, Status, RunWithBinding, (void*, void*, void*))                                            \
  X(134, Status, CreateIoBinding, (void*, void**))                                                 \
  X(136, Status, BindInput, (void*, const char*, void*))                                           \
  X(137, Status, BindOutput, (void*, const char*, void*))                                          \
  X(170, Status, AppendTensorRT, (void*, void*))                                                   \
  X(171, Status, CreateTensorRTOptions, (void**))                                                  \
  X(172, Status, UpdateTensorRTOptions, (void*, Texts, Texts, size_t))                             \
  X(204, Status, AppendCuda, (void*, void*))                                                       \
  X(205, Status, CreateCudaOptions, (void**))                                                      \
  X(206, Status, UpdateCudaOptions, (void*, Texts, Texts, size_t))
#define DECLARE_AT(place, result, name, parameters) result(*name) parameters;
#define TAKE(place, result, name, parameters) api.name = table[place];

/* The first version with all of these, and the last for a Jetson Nano. */
enum { API_VERSION = 11, LOG_ONLY_FATAL = 4, DEVICE_ALLOCATOR = 0, DEFAULT_MEMORY = 0 };

typedef struct {
  void* const* (*table)(uint32_t version);
  const char* (*version)(void);
} Base;

static const struct {
  const char* name;
  int number;
} kLevels[] = {{"disabled", 0}, {"basic", 1}, {"extended", 2}, {"all", 99}};

static const struct {
  uint8_t code, bits;
  int number;
} kTypes[] = {
    {kDLFloat, 32, 1}, {kDLUInt, 8, 2},    {kDLInt, 8, 3},     {kDLUInt, 16, 4},
    {kDLInt, 16, 5},   {kDLInt, 32, 6},    {kDLInt, 64, 7},    {kDLBool, 8, 9},
    {kDLFloat, 16, 10}, {kDLFloat, 64, 11}, {kDLUInt, 32, 12}, {kDLUInt, 64, 13},
};

static struct {
  FUNCTIONS(DECLARE_AT)
} api;
static const Base* base;
static void *session, *binding;

static bool ok(Status status) { return status == NULL || fail("%s", api.GetErrorMessage(status)); }

static bool open_api(const Model* model) {
  /* It uploads telemetry unless this is set before it loads. */
  if (setenv("ORT_DISABLE_TELEMETRY", "1", true) != 0) return fail_for_memory();
  if (!open_library(model, "libonnxruntime.so*")) return false;
  const Base* (*get_base)(void) = library_function("OrtGetApiBase");
  if (get_base == NULL) return false;
  base = get_base();
  void* const* table = base->table(API_VERSION);
  if (table == NULL) return fail("it is version %s, and 1.%d is the oldest", base->version(), API_VERSION);
  FUNCTIONS(TAKE)
  return true;
}

static bool set_level(void* options, const char* name) {
  for (size_t i = 0; i < sizeof kLevels / sizeof *kLevels; i++) {
    if (strcmp(name, kLevels[i].name) == 0) {
      return ok(api.SetSessionGraphOptimizationLevel(options, kLevels[i].number));
    }
  }
  return fail("there is no graph_optimization_level %s", name);
}

/* CUDA takes the nodes that TensorRT leaves. Keys that start with "provider." are the named one's. */
static bool add_providers(const Model* model, void* options, const char* provider) {
  static const char kPrefix[] = "provider.";
  const char *keys[MOST_SETTINGS], *values[MOST_SETTINGS];
  size_t count = 0;
  for (const Setting* each = model->settings; each < model->settings + model->setting_count; each++) {
    if (strncmp(each->key, kPrefix, strlen(kPrefix)) != 0) continue;
    keys[count] = each->key + strlen(kPrefix);
    values[count++] = each->value;
  }
  void* own;
  if (strcmp(provider, "tensorrt") == 0) {
    if (!ok(api.CreateTensorRTOptions(&own)) || !ok(api.UpdateTensorRTOptions(own, keys, values, count)) ||
        !ok(api.AppendTensorRT(options, own))) {
      return false;
    }
    count = 0;
  }
  return ok(api.CreateCudaOptions(&own)) && ok(api.UpdateCudaOptions(own, keys, values, count)) &&
         ok(api.AppendCuda(options, own));
}

static bool configure(const Model* model, void* options, const Setting* setting) {
  if (strcmp(setting->key, "graph_optimization_level") == 0) return set_level(options, setting->value);
  if (strcmp(setting->key, "provider") == 0) return add_providers(model, options, setting->value);
  return ok(api.AddSessionConfigEntry(options, setting->key, setting->value));
}

bool engine_open(const Model* model) {
  void *environment, *options;
  if (!open_api(model) || !ok(api.CreateEnv(LOG_ONLY_FATAL, "farm", &environment)) ||
      !ok(api.DisableTelemetryEvents(environment)) || !ok(api.CreateSessionOptions(&options)) ||
      !ok(api.SetIntraOpNumThreads(options, atoi(model->threads)))) {
    return false;
  }
  for (int i = 0; i < model->setting_count; i++) {
    if (!configure(model, options, &model->settings[i])) return false;
  }
  return ok(api.CreateSession(environment, model->path, options, &session)) &&
         ok(api.CreateIoBinding(session, &binding));
}

static bool wrap(const DLTensor* tensor, void** value) {
  const char* place = tensor->device.device_type == kDLCUDA ? "Cuda" : "Cpu";
  void* memory;
  if (!ok(api.CreateMemoryInfo(place, DEVICE_ALLOCATOR, 0, DEFAULT_MEMORY, &memory))) return false;
  for (size_t i = 0; i < sizeof kTypes / sizeof *kTypes; i++) {
    if (kTypes[i].code == tensor->dtype.code && kTypes[i].bits == tensor->dtype.bits) {
      return ok(api.CreateTensorWithData(memory, tensor->data, size_of(tensor), tensor->shape,
                                         (size_t)tensor->ndim, kTypes[i].number, value));
    }
  }
  return fail("it has no type for one of the tensors");
}

bool engine_bind(const Model* model, const DLTensor* tensors, int count) {
  void *allocator, *value = NULL;
  if (!ok(api.GetDefaultAllocator(&allocator))) return false;
  for (int i = 0; i < count; i++) {
    char* name;
    bool is_input = i < model->inputs;
    if (!ok(is_input ? api.SessionGetInputName(session, (size_t)i, allocator, &name)
                     : api.SessionGetOutputName(session, (size_t)(i - model->inputs), allocator, &name)) ||
        !wrap(&tensors[i], &value) || !ok((is_input ? api.BindInput : api.BindOutput)(binding, name, value))) {
      return false;
    }
    api.ReleaseValue(value);
  }
  return true;
}

bool engine_run(void) { return ok(api.RunWithBinding(session, NULL, binding)); }

const char* engine_version(void) { return base == NULL ? "" : base->version(); }
