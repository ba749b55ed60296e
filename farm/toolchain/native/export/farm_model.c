/* TVM's libraries are opened at run time, so a program that uses this links against none of them. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "farm_model.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/c_api.h>

enum { TEXT_SIZE = 256, ERROR_SIZE = 4096, MOST_AXES = 64, POOLED_ALLOCATOR = 2, NAME_ATTRIBUTE = 5 };

typedef struct {
  TVMFFIAny* items;
  int count;
} Values;

struct FarmModel {
  char folder[PATH_MAX];
  char* settings; /* The lines of model.txt, each ended by a zero. */
  size_t settings_size;
  char gpu_name[TEXT_SIZE];
  DLDevice device;
  bool is_network;
  bool replays;
  Values owned;   /* Released by farm_close. */
  Values results; /* Released by a network's next call. */
  Values arguments, inputs, outputs;
  TVMFFIAny entry, sync, replay, output, output_count;
};

#define FFI_FUNCTIONS(X)       \
  X(TVMFFIDataTypeFromString)  \
  X(TVMFFIErrorMoveFromRaised) \
  X(TVMFFIFunctionCall)        \
  X(TVMFFIFunctionGetGlobal)   \
  X(TVMFFIObjectDecRef)
#define DECLARE(name) __typeof__(name)* name;
#define LOOK_UP(name) \
  if ((ffi.name = (__typeof__(name)*)dlsym(RTLD_DEFAULT, #name)) == NULL) return fail("%s", dlerror());

#define NONE ((TVMFFIAny){.type_index = kTVMFFINone})
#define FALSE ((TVMFFIAny){.type_index = kTVMFFIBool})
#define INTEGER(value) ((TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = (value)})
#define TEXT(value) ((TVMFFIAny){.type_index = kTVMFFIRawStr, .v_c_str = (value)})
#define DEVICE(value) ((TVMFFIAny){.type_index = kTVMFFIDevice, .v_device = (value)})
#define LIST(...) (TVMFFIAny[]){__VA_ARGS__}, (int)(sizeof((TVMFFIAny[]){__VA_ARGS__}) / sizeof(TVMFFIAny))

static struct {
  FFI_FUNCTIONS(DECLARE)
} ffi;
static char error[ERROR_SIZE];

const char* farm_error(void) { return error; }

__attribute__((format(printf, 1, 2))) static bool fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(error, sizeof error, format, arguments);
  va_end(arguments);
  return false;
}

static bool succeeded(int status) {
  if (status == 0) return true;
  TVMFFIObjectHandle raised = NULL;
  ffi.TVMFFIErrorMoveFromRaised(&raised);
  if (raised == NULL) return fail("a call returned %d", status);
  const TVMFFIErrorCell* cell = (const TVMFFIErrorCell*)((TVMFFIObject*)raised + 1);
  fail("%.*s", (int)cell->message.size, cell->message.data);
  ffi.TVMFFIObjectDecRef(raised);
  return false;
}

static bool append(Values* values, TVMFFIAny value) {
  TVMFFIAny* items = realloc(values->items, (size_t)(values->count + 1) * sizeof value);
  if (items == NULL) return fail("out of memory");
  items[values->count++] = value;
  values->items = items;
  return true;
}

static void release(Values* values) {
  while (values->count > 0) {
    TVMFFIAny value = values->items[--values->count];
    if (value.type_index >= kTVMFFIStaticObjectBegin) ffi.TVMFFIObjectDecRef(value.v_obj);
  }
}

/* `owner` holds the result. Both are NULL for a function that returns nothing. */
static bool call(Values* owner, TVMFFIAny* result, TVMFFIAny function, TVMFFIAny* arguments, int count) {
  TVMFFIAny returned = NONE;
  if (!succeeded(ffi.TVMFFIFunctionCall(function.v_obj, arguments, count, &returned))) return false;
  if (result != NULL) *result = returned;
  return owner == NULL || append(owner, returned);
}

static bool find_global(const char* name, TVMFFIAny* function) {
  TVMFFIByteArray key = {name, strlen(name)};
  *function = (TVMFFIAny){.type_index = kTVMFFIFunction};
  if (!succeeded(ffi.TVMFFIFunctionGetGlobal(&key, &function->v_ptr))) return false;
  if (function->v_ptr == NULL) return fail("the libraries in lib/ lack %s", name);
  ffi.TVMFFIObjectDecRef(function->v_ptr); /* TVM's table keeps it alive. */
  return true;
}

static bool call_global(Values* owner, TVMFFIAny* result, const char* name, TVMFFIAny* arguments, int count) {
  TVMFFIAny function;
  return find_global(name, &function) && call(owner, result, function, arguments, count);
}

static bool find_member(FarmModel* model, TVMFFIAny module, const char* name, TVMFFIAny* function) {
  return call_global(&model->owned, function, "ffi.ModuleGetFunction", LIST(module, TEXT(name), FALSE)) &&
         (function->type_index == kTVMFFIFunction || fail("the library has no function %s", name));
}

const char* farm_setting(const FarmModel* model, const char* key, int index) {
  size_t length = strlen(key);
  for (size_t at = 0; at < model->settings_size; at += strlen(model->settings + at) + 1) {
    const char* line = model->settings + at;
    if (strncmp(line, key, length) == 0 && line[length] == ' ' && index-- == 0) return line + length + 1;
  }
  return NULL;
}

static bool locate(const FarmModel* model, const char* folder, const char* name, char path[PATH_MAX]) {
  return snprintf(path, PATH_MAX, "%s/%s/%s", model->folder, folder, name) < PATH_MAX ||
         fail("the path of %s is too long", name);
}

static bool read_settings(FarmModel* model) {
  char path[PATH_MAX];
  if (!locate(model, "model", "model.txt", path)) return false;
  FILE* file = fopen(path, "re");
  if (file == NULL) return fail("cannot read %s: %s", path, strerror(errno));
  size_t room = 0;
  ssize_t size = getdelim(&model->settings, &room, '\0', file);
  fclose(file);
  for (ssize_t at = 0; at < size; at++) {
    if (model->settings[at] == '\n') model->settings[at] = '\0';
  }
  model->settings_size = size > 0 ? (size_t)size : 0;
  const char* const needed[] = {"name", "kind", "entry", "device", "weights", "threads", NULL};
  for (const char* const* key = needed; *key != NULL; key++) {
    if (farm_setting(model, *key, 0) == NULL) return fail("%s has no line \"%s\"", path, *key);
  }
  model->is_network = strcmp(farm_setting(model, "kind", 0), "model") == 0;
  model->device.device_type = (DLDeviceType)atoi(farm_setting(model, "device", 0));
  return true;
}

/* Left alone, TVM takes half the cores. With more threads than cores, they spin in each other's way. */
static bool set_variables(const FarmModel* model) {
  char name[TEXT_SIZE], count[TEXT_SIZE];
  const char* line;
  for (int i = 0; (line = farm_setting(model, "variable", i)) != NULL; i++) {
    int length = (int)strcspn(line, "=");
    snprintf(name, sizeof name, "%.*s", length, line);
    if (line[length] != '=' || setenv(name, line + length + 1, 0) != 0) return fail("cannot set %s", line);
  }
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) return fail("no list of cores: %s", strerror(errno));
  int timed = atoi(farm_setting(model, "threads", 0));
  snprintf(count, sizeof count, "%d", timed > 0 && timed < CPU_COUNT(&cores) ? timed : CPU_COUNT(&cores));
  return setenv("TVM_NUM_THREADS", count, 0) == 0 || fail("cannot set TVM_NUM_THREADS");
}

static bool open_runtime(const FarmModel* model) {
  char path[PATH_MAX];
  const char* name;
  for (int i = 0; (name = farm_setting(model, "library", i)) != NULL; i++) {
    if (!locate(model, "lib", name, path)) return false;
    if (dlopen(path, RTLD_LAZY | RTLD_GLOBAL) == NULL) return fail("%s", dlerror());
  }
  FFI_FUNCTIONS(LOOK_UP)
  return true;
}

/* Empty for a value of another type. */
static TVMFFIByteArray text_in(const TVMFFIAny* value) {
  if (value->type_index == kTVMFFIStr) return *(const TVMFFIByteArray*)(value->v_obj + 1);
  return (TVMFFIByteArray){value->v_bytes, value->type_index == kTVMFFISmallStr ? value->small_str_len : 0};
}

static bool name_gpu(FarmModel* model) {
  if (model->device.device_type == kDLCPU) return true;
  TVMFFIAny name;
  if (!call_global(&model->owned, &name, "runtime.GetDeviceAttr",
                   LIST(INTEGER(model->device.device_type), INTEGER(0), INTEGER(NAME_ATTRIBUTE)))) {
    return false;
  }
  TVMFFIByteArray text = text_in(&name);
  snprintf(model->gpu_name, sizeof model->gpu_name, "%.*s", (int)text.size, text.data);
  return true;
}

/* For a model that another runtime than TVM's runs. */
static bool open_engine(FarmModel* model, TVMFFIAny module) {
  const char* engine = farm_setting(model, "engine", 0);
  if (engine == NULL) return true;
  char files[PATH_MAX], libraries[PATH_MAX];
  TVMFFIAny function, refusal;
  if (!locate(model, "model", "", files) || !locate(model, "lib", engine, libraries) ||
      !find_member(model, module, "open", &function) ||
      !call(&model->owned, &refusal, function, LIST(TEXT(files), TEXT(libraries)))) {
    return false;
  }
  TVMFFIByteArray text = text_in(&refusal);
  return text.size == 0 || fail("%s cannot load the model: %.*s", engine, (int)text.size, text.data);
}

static bool find_entry(FarmModel* model) {
  char path[PATH_MAX];
  TVMFFIAny module, function;
  if (!locate(model, "model", "library.so", path) ||
      !call_global(&model->owned, &module, "ffi.ModuleLoadFromFile", LIST(TEXT(path))) ||
      !open_engine(model, module)) {
    return false;
  }
  if (model->is_network && farm_setting(model, "engine", 0) != NULL) {
    if (!find_member(model, module, "output", &model->output) ||
        !find_member(model, module, "output_count", &model->output_count)) {
      return false;
    }
  } else if (model->is_network) {
    /* A VM takes each device that it may use, with an allocator. The last is the host. */
    TVMFFIAny places[] = {INTEGER(model->device.device_type), INTEGER(0), INTEGER(POOLED_ALLOCATOR),
                          INTEGER(kDLCPU),                    INTEGER(0), INTEGER(POOLED_ALLOCATOR)};
    int count = (int)(sizeof places / sizeof *places) / (model->device.device_type == kDLCPU ? 2 : 1);
    if (!find_member(model, module, "vm_load_executable", &function) ||
        !call(&model->owned, &module, function, NULL, 0) ||
        !find_member(model, module, "vm_initialization", &function) ||
        !call(NULL, NULL, function, places, count)) {
      return false;
    }
  }
  return find_member(model, module, farm_setting(model, "entry", 0), &model->entry) &&
         find_global("runtime.Device_StreamSync", &model->sync);
}

/* `described` is a type and its sizes, as "float32 1 1000". */
static bool allocate(FarmModel* model, const char* described, TVMFFIAny* tensor) {
  TVMFFIByteArray name = {described, strcspn(described, " ")};
  TVMFFIAny type = {.type_index = kTVMFFIDataType}, sizes[MOST_AXES], shape;
  int axes = 0;
  for (char* next = (char*)described + name.size; *next == ' ' && axes < MOST_AXES; axes++) {
    sizes[axes] = INTEGER(strtoll(next, &next, 10));
  }
  return succeeded(ffi.TVMFFIDataTypeFromString(&name, &type.v_dtype)) &&
         call_global(&model->owned, &shape, "ffi.Shape", sizes, axes) &&
         call_global(&model->owned, tensor, "runtime.TVMTensorAllocWithScope",
                     LIST(shape, type, DEVICE(model->device), NONE));
}

/* Each is "in", "out" or "inout", and then described. */
static bool add_argument(FarmModel* model, const char* line) {
  const char* described = strchr(line, ' ');
  if (described == NULL) return fail("model.txt has the argument \"%s\", without a type", line);
  bool is_read = strncmp(line, "in", 2) == 0, is_written = strncmp(line, "in ", 3) != 0;
  char name[TEXT_SIZE];
  snprintf(name, sizeof name, "in_%d", model->arguments.count);
  TVMFFIAny tensor;
  return (is_read ? call_global(&model->owned, &tensor, "vm.builtin.tensor_cache.get", LIST(TEXT(name)))
                  : allocate(model, described + 1, &tensor)) &&
         append(&model->arguments, tensor) && (!is_read || append(&model->inputs, tensor)) &&
         (!is_written || append(&model->outputs, tensor));
}

static bool load_tensors(FarmModel* model) {
  char path[PATH_MAX];
  const char* line = farm_setting(model, "tensors", 0);
  if (line != NULL && (!locate(model, line, "", path) ||
                       !call_global(NULL, NULL, "vm.builtin.tensor_cache.load",
                                    LIST(TEXT(path), INTEGER(model->device.device_type), INTEGER(0))))) {
    return false;
  }
  for (int i = 0; (line = farm_setting(model, "argument", i)) != NULL; i++) {
    if (!add_argument(model, line)) return false;
  }
  TVMFFIAny weights;
  int count = atoi(farm_setting(model, "weights", 0));
  return count == 0 || (call_global(&model->owned, &weights, "vm.builtin.param_array_from_cache",
                                    LIST(TEXT("p"), INTEGER(count))) &&
                        append(&model->arguments, weights));
}

/* The cache belongs to the process, and the next model's tensors have the same names. */
static bool take_tensors(FarmModel* model) {
  bool loaded = load_tensors(model);
  return call_global(NULL, NULL, "vm.builtin.tensor_cache.clear", NULL, 0) && loaded;
}

FarmModel* farm_open(const char* folder) {
  FarmModel* model = calloc(1, sizeof *model);
  if (model == NULL || realpath(folder, model->folder) == NULL) {
    fail("cannot open %s: %s", folder, strerror(errno));
  } else if (read_settings(model) && set_variables(model) && open_runtime(model) && name_gpu(model) &&
             find_entry(model) && take_tensors(model)) {
    return model;
  }
  farm_close(model);
  return NULL;
}

void farm_close(FarmModel* model) {
  if (model == NULL) return;
  release(&model->results);
  release(&model->owned);
  free(model->results.items);
  free(model->owned.items);
  free(model->arguments.items);
  free(model->inputs.items);
  free(model->outputs.items);
  free(model->settings);
  free(model);
}

/* A network returns a tensor, or tuples of them. */
static bool add_outputs(FarmModel* model, TVMFFIAny value) {
  if (value.type_index == kTVMFFITensor) return append(&model->outputs, value);
  TVMFFIAny size, item;
  if (!call_global(&model->results, &size, "ffi.ArraySize", LIST(value))) return false;
  for (int64_t i = 0; i < size.v_int64; i++) {
    if (!call_global(&model->results, &item, "ffi.ArrayGetItem", LIST(value, INTEGER(i))) ||
        !add_outputs(model, item)) {
      return false;
    }
  }
  return true;
}

static bool add_engine_outputs(FarmModel* model) {
  TVMFFIAny count, output;
  if (!call(&model->results, &count, model->output_count, NULL, 0)) return false;
  for (int64_t i = 0; i < count.v_int64; i++) {
    if (!call(&model->results, &output, model->output, LIST(INTEGER(i))) || !append(&model->outputs, output)) return false;
  }
  return true;
}

bool farm_launch(FarmModel* model) {
  if (model->replays) return call(NULL, NULL, model->replay, NULL, 0);
  release(&model->results);
  if (model->is_network) model->outputs.count = 0;
  TVMFFIAny result;
  return call(&model->results, &result, model->entry, model->arguments.items, model->arguments.count) &&
         (!model->is_network || (model->output.v_obj ? add_engine_outputs(model) : add_outputs(model, result)));
}

bool farm_wait(FarmModel* model) {
  return model->device.device_type == kDLCPU ||
         call(NULL, NULL, model->sync, LIST(DEVICE(model->device), INTEGER(0)));
}

bool farm_call(FarmModel* model) { return farm_launch(model) && farm_wait(model); }

bool farm_use_graph(FarmModel* model, bool* is_graph) {
  TVMFFIAny recorded = FALSE;
  model->replays = *is_graph = false;
  if (model->is_network && model->output.v_obj == NULL && model->device.device_type == kDLCUDA &&
      find_global("farm.replay.cuda", &model->replay)) {
    if (!call_global(NULL, NULL, "farm.begin_recording.cuda", NULL, 0) || !farm_launch(model) ||
        !call_global(&model->owned, &recorded, "farm.end_recording.cuda", NULL, 0)) {
      return false;
    }
  }
  model->replays = *is_graph = recorded.v_int64 != 0;
  return farm_wait(model);
}

static DLTensor* tensor_at(const Values* values, int index) {
  if (index >= 0 && index < values->count) return (DLTensor*)(values->items[index].v_obj + 1);
  fail("there is no tensor %d among %d", index, values->count);
  return NULL;
}

int farm_input_count(const FarmModel* model) { return model->inputs.count; }
int farm_output_count(const FarmModel* model) { return model->outputs.count; }
DLTensor* farm_input(const FarmModel* model, int index) { return tensor_at(&model->inputs, index); }
DLTensor* farm_output(const FarmModel* model, int index) { return tensor_at(&model->outputs, index); }
const char* farm_gpu_name(const FarmModel* model) { return model->gpu_name; }

size_t farm_size(const DLTensor* tensor) {
  if (tensor == NULL) return 0;
  size_t size = (size_t)(tensor->dtype.bits * tensor->dtype.lanes + CHAR_BIT - 1) / CHAR_BIT;
  for (int axis = 0; axis < tensor->ndim; axis++) size *= (size_t)tensor->shape[axis];
  return size;
}

static bool copy(const char* function, DLTensor* tensor, void* data, size_t size) {
  if (tensor == NULL) return false;
  if (size != farm_size(tensor)) return fail("the tensor has %zu bytes, not %zu", farm_size(tensor), size);
  TVMFFIAny place = {.type_index = kTVMFFIDLTensorPtr, .v_ptr = tensor};
  TVMFFIAny bytes = {.type_index = kTVMFFIOpaquePtr, .v_ptr = data};
  return size == 0 || call_global(NULL, NULL, function, LIST(place, bytes, INTEGER((int64_t)size)));
}

bool farm_write(DLTensor* tensor, const void* data, size_t size) {
  return copy("runtime.TVMTensorCopyFromBytes", tensor, (void*)data, size);
}

bool farm_read(DLTensor* tensor, void* data, size_t size) {
  return copy("runtime.TVMTensorCopyToBytes", tensor, data, size);
}
