/* TVM's libraries are opened at run time, so a program that uses this links against none of them. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "farm_model.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/sendfile.h>
#include <tvm/ffi/c_api.h>
#include <unistd.h>

#include "mapped_tensor.h"

enum { TEXT_SIZE = 256, ERROR_SIZE = 4096, MOST_AXES = 64, WORD_BITS = 32, NO_FILE = -1 };
/* TVM's own numbers. */
enum { POOLED_ALLOCATOR = 2, NAME_ATTRIBUTE = 5, ON_LISTED_CORES = -2 };
static const char kThreads[] = "TVM_NUM_THREADS";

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
  const char* engine; /* NULL for TVM. */
  bool is_network, has_graph, was_resized;
  int threads;
  int code; /* The descriptor of its own copy of library.so. */
  char code_path[TEXT_SIZE];
  Values owned, inputs; /* Released by farm_close. */
  Values results;       /* Released by a network's next call. */
  Values arguments, outputs;
  TVMFFIAny entry, sync, replay, random_state;
  TVMFFIAny output, output_count, reset, close; /* Those of another engine's shim. */
};

#define FFI_FUNCTIONS(X)       \
  X(TVMFFIDataTypeFromString)  \
  X(TVMFFIErrorMoveFromRaised) \
  X(TVMFFIFunctionCall)        \
  X(TVMFFIFunctionGetGlobal)   \
  X(TVMFFIObjectDecRef)        \
  X(TVMFFITensorFromDLPack)
#define DECLARE(name) __typeof__(name)* name;
#define LOOK_UP(name) \
  if (!ffi.name && !(ffi.name = (__typeof__(name)*)dlsym(RTLD_DEFAULT, #name))) return fail("%s", dlerror());

#define NONE ((TVMFFIAny){.type_index = kTVMFFINone})
#define FALSE ((TVMFFIAny){.type_index = kTVMFFIBool})
#define INTEGER(value) ((TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = (value)})
#define TEXT(value) ((TVMFFIAny){.type_index = kTVMFFIRawStr, .v_c_str = (value)})
#define DEVICE(value) ((TVMFFIAny){.type_index = kTVMFFIDevice, .v_device = (value)})
#define LIST(...) (TVMFFIAny[]){__VA_ARGS__}, (int)(sizeof((TVMFFIAny[]){__VA_ARGS__}) / sizeof(TVMFFIAny))

static struct {
  FFI_FUNCTIONS(DECLARE)
} ffi;
static _Thread_local char error[ERROR_SIZE];
/* TVM's cache of tensors, the environment and a GPU's one recorded graph belong to the whole process. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static const FarmModel* recorded;
static int open_on_gpu;
static atomic_int most_threads;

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

/* `owner` holds the result. Without one, the caller does, if the function returns an object. */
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
  model->engine = farm_setting(model, "engine", 0);
  model->device.device_type = (DLDeviceType)atoi(farm_setting(model, "device", 0));
  return true;
}

static bool set_variables(const FarmModel* model) {
  char name[TEXT_SIZE];
  const char* line;
  for (int i = 0; (line = farm_setting(model, "variable", i)) != NULL; i++) {
    int length = (int)strcspn(line, "=");
    snprintf(name, sizeof name, "%.*s", length, line);
    if (line[length] != '=' || setenv(name, line + length + 1, 0) != 0) return fail("cannot set %s", line);
  }
  return true;
}

/* Left alone, TVM takes half the cores. With more threads than cores, they spin in each other's way. */
static bool count_threads(FarmModel* model) {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) return fail("no list of cores: %s", strerror(errno));
  int timed = atoi(farm_setting(model, "threads", 0)), asked = getenv(kThreads) ? atoi(getenv(kThreads)) : 0;
  model->threads = asked > 0 ? asked : timed > 0 && timed < CPU_COUNT(&cores) ? timed : CPU_COUNT(&cores);
  if (model->engine == NULL && model->threads > most_threads) most_threads = model->threads;
  return true;
}

/* Each thread that calls TVM has a pool of its own. The list of cores sizes it for good, at its first use. */
static bool use_threads(FarmModel* model) {
  static _Thread_local int in_use;
  if (model->engine != NULL || model->device.device_type != kDLCPU || in_use == model->threads) return true;
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return fail("no list of cores: %s", strerror(errno));
  int count = most_threads < CPU_SETSIZE ? most_threads : CPU_SETSIZE;
  char names[count][sizeof "-2147483648"];
  TVMFFIAny cores[count], list;
  for (int core = 0, listed = 0; listed < count; core = (core + 1) % CPU_SETSIZE) {
    if (!CPU_ISSET(core, &allowed)) continue;
    snprintf(names[listed], sizeof *names, "%d", core);
    cores[listed] = TEXT(names[listed]);
    listed++;
  }
  if (!call_global(&model->results, &list, "ffi.Array", cores, count) ||
      !call_global(NULL, NULL, "runtime.config_threadpool",
                   LIST(INTEGER(ON_LISTED_CORES), INTEGER(model->threads), list))) {
    return false;
  }
  in_use = model->threads;
  return true;
}

/* A second copy of TVM's runtime would end the process, so one that is loaded already is used. */
static bool open_runtime(const FarmModel* model) {
  char path[PATH_MAX];
  const char* name;
  for (int i = 0; (name = farm_setting(model, "library", i)) != NULL; i++) {
    if (dlopen(name, RTLD_LAZY | RTLD_GLOBAL | RTLD_NOLOAD) != NULL) continue;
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

/* By its path, the loader would give the code that it already has from there: with another model's state in
 * its variables, or that of an export which has since been replaced. */
static bool load_code(FarmModel* model, TVMFFIAny* module) {
  char path[PATH_MAX];
  if (!locate(model, "model", "library.so", path)) return false;
  int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return fail("cannot read %s: %s", path, strerror(errno));
  model->code = memfd_create("library.so", MFD_CLOEXEC);
  ssize_t copied = model->code < 0 ? -1 : 1;
  while (copied > 0) copied = sendfile(model->code, file, NULL, INT_MAX);
  if (copied < 0) fail("cannot copy %s into memory: %s", path, strerror(errno));
  close(file);
  snprintf(model->code_path, sizeof model->code_path, "/proc/self/fd/%d", model->code);
  if (copied < 0) return false;
  if (call_global(&model->owned, module, "ffi.Module.load_from_file.so", LIST(TEXT(model->code_path), TEXT("so")))) {
    return true;
  }
  char reason[ERROR_SIZE];
  strcpy(reason, error);
  return fail("cannot load %s: %s", path, reason);
}

/* While its code stays loaded, its descriptor stays open, so that no other copy gets the same path. */
static void forget_code(const FarmModel* model) {
  if (model->code == NO_FILE) return;
  void* loaded = dlopen(model->code_path, RTLD_LAZY | RTLD_NOLOAD);
  if (loaded != NULL) {
    dlclose(loaded);
  } else {
    close(model->code);
  }
}

/* For a model that another runtime than TVM's runs. Its shim reads the number of threads as TVM would. */
static bool open_engine(FarmModel* model, TVMFFIAny module) {
  char files[PATH_MAX], libraries[PATH_MAX], count[TEXT_SIZE];
  TVMFFIAny function, refusal;
  if (!locate(model, "model", "", files) || !locate(model, "lib", model->engine, libraries) ||
      !find_member(model, module, "open", &function) ||
      (model->is_network && !(find_member(model, module, "output", &model->output) &&
                              find_member(model, module, "output_count", &model->output_count) &&
                              find_member(model, module, "reset", &model->reset) &&
                              find_member(model, module, "close", &model->close)))) {
    return false;
  }
  bool is_asked = getenv(kThreads) != NULL;
  snprintf(count, sizeof count, "%d", model->threads);
  if (setenv(kThreads, count, false) != 0) return fail("cannot set %s", kThreads);
  bool answered = call(&model->owned, &refusal, function, LIST(TEXT(files), TEXT(libraries)));
  if (!is_asked) unsetenv(kThreads);
  if (!answered) return false;
  TVMFFIByteArray text = text_in(&refusal);
  return text.size == 0 || fail("%s cannot load the model: %.*s", model->engine, (int)text.size, text.data);
}

/* A VM takes each device that it may use, with an allocator. The last is the host. */
static bool start_vm(FarmModel* model, TVMFFIAny* module) {
  TVMFFIAny function, places[] = {INTEGER(model->device.device_type), INTEGER(0), INTEGER(POOLED_ALLOCATOR),
                                  INTEGER(kDLCPU),                    INTEGER(0), INTEGER(POOLED_ALLOCATOR)};
  int count = (int)(sizeof places / sizeof *places) / (model->device.device_type == kDLCPU ? 2 : 1);
  return find_member(model, *module, "vm_load_executable", &function) &&
         call(&model->owned, module, function, NULL, 0) &&
         find_member(model, *module, "vm_initialization", &function) && call(NULL, NULL, function, places, count);
}

static bool find_entry(FarmModel* model) {
  TVMFFIAny module;
  return load_code(model, &module) &&
         (model->engine != NULL ? open_engine(model, module) : !model->is_network || start_vm(model, &module)) &&
         find_member(model, module, farm_setting(model, "entry", 0), &model->entry) &&
         find_global("runtime.Device_StreamSync", &model->sync);
}

static bool allocate(FarmModel* model, Values* owner, TVMFFIAny* tensor, DLDataType type, TVMFFIAny* sizes, int rank) {
  TVMFFIAny shape, element = {.type_index = kTVMFFIDataType, .v_dtype = type};
  if (!call_global(NULL, &shape, "ffi.Shape", sizes, rank)) return false;
  bool made =
      call_global(owner, tensor, "runtime.TVMTensorAllocWithScope", LIST(shape, element, DEVICE(model->device), NONE));
  ffi.TVMFFIObjectDecRef(shape.v_obj);
  return made;
}

/* `described` is a type and its sizes, as "float32 1 1000". */
static bool allocate_output(FarmModel* model, const char* described, TVMFFIAny* tensor) {
  TVMFFIByteArray name = {described, strcspn(described, " ")};
  TVMFFIAny sizes[MOST_AXES];
  DLDataType type;
  int rank = 0;
  for (char* next = (char*)described + name.size; *next == ' ' && rank < MOST_AXES; rank++) {
    sizes[rank] = INTEGER(strtoll(next, &next, 10));
  }
  return succeeded(ffi.TVMFFIDataTypeFromString(&name, &type)) &&
         allocate(model, &model->owned, tensor, type, sizes, rank);
}

/* Each is "in", "out" or "inout", and then described. */
static bool add_argument(FarmModel* model, const char* line) {
  const char* described = strchr(line, ' ');
  if (described == NULL) return fail("model.txt has the argument \"%s\", without a type", line);
  bool is_read = strncmp(line, "in", 2) == 0, is_written = strncmp(line, "in ", 3) != 0;
  char name[TEXT_SIZE];
  snprintf(name, sizeof name, "in_%d", model->arguments.count);
  TVMFFIAny tensor;
  return (is_read ? call_global(&model->inputs, &tensor, "vm.builtin.tensor_cache.get", LIST(TEXT(name)))
                  : allocate_output(model, described + 1, &tensor)) &&
         append(&model->arguments, tensor) && (!is_written || append(&model->outputs, tensor));
}

/* A line is the weight's name in TVM's cache, its file, its type and its sizes. */
static bool map_weight(FarmModel* model, const char* line) {
  char name[TEXT_SIZE], file[TEXT_SIZE], type_name[TEXT_SIZE], path[PATH_MAX];
  int used = 0, rank = 0;
  if (sscanf(line, "%255s %255s %255s%n", name, file, type_name, &used) != 3) {
    return fail("model.txt has the weight \"%s\", without a file and a type", line);
  }
  int64_t shape[MOST_AXES];
  for (char* next = (char*)line + used; *next == ' ' && rank < MOST_AXES; rank++) {
    shape[rank] = strtoll(next, &next, 10);
  }
  DLDataType type;
  if (!succeeded(ffi.TVMFFIDataTypeFromString(&(TVMFFIByteArray){type_name, strlen(type_name)}, &type)) ||
      !locate(model, "model", file, path)) {
    return false;
  }
  DLManagedTensor* mapped = map_tensor(path, type, shape, rank);
  if (mapped == NULL) return fail("cannot map %s: %s", path, strerror(errno));
  TVMFFIAny tensor = {.type_index = kTVMFFITensor};
  return succeeded(ffi.TVMFFITensorFromDLPack(mapped, false, false, &tensor.v_ptr)) &&
         append(&model->owned, tensor) &&
         call_global(NULL, NULL, "vm.builtin.tensor_cache.update", LIST(TEXT(name), tensor, FALSE));
}

static bool load_tensors(FarmModel* model) {
  char path[PATH_MAX];
  const char* line = farm_setting(model, "tensors", 0);
  if (line != NULL && (!locate(model, line, "", path) ||
                       !call_global(NULL, NULL, "vm.builtin.tensor_cache.load",
                                    LIST(TEXT(path), INTEGER(model->device.device_type), INTEGER(0))))) {
    return false;
  }
  for (int i = 0; (line = farm_setting(model, "mapped", i)) != NULL; i++) {
    if (!map_weight(model, line)) return false;
  }
  for (int i = 0; (line = farm_setting(model, "argument", i)) != NULL; i++) {
    if (!add_argument(model, line)) return false;
  }
  if ((line = farm_setting(model, "random_state", 0)) != NULL &&
      !call_global(&model->owned, &model->random_state, "vm.builtin.tensor_cache.get", LIST(TEXT(line)))) {
    return false;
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

static bool seed_afresh(FarmModel* model) {
  uint64_t seed;
  if (model->random_state.v_obj == NULL) return true;
  if (getrandom(&seed, sizeof seed, 0) != sizeof seed) return fail("no random seed: %s", strerror(errno));
  return farm_seed(model, seed);
}

FarmModel* farm_open(const char* folder) {
  FarmModel* model = calloc(1, sizeof *model);
  if (model == NULL || realpath(folder, model->folder) == NULL) {
    fail("cannot open %s: %s", folder, strerror(errno));
    free(model);
    return NULL;
  }
  model->code = NO_FILE;
  pthread_mutex_lock(&lock);
  recorded = NULL; /* A graph writes to memory that TVM's pool may now give to another model. */
  bool opened = read_settings(model) && set_variables(model) && count_threads(model) && open_runtime(model) &&
                name_gpu(model) && find_entry(model) && take_tensors(model) && seed_afresh(model);
  open_on_gpu += model->gpu_name[0] != '\0';
  pthread_mutex_unlock(&lock);
  if (opened) return model;
  char reason[ERROR_SIZE];
  strcpy(reason, error);
  farm_close(model);
  fail("%s", reason);
  return NULL;
}

/* TVM's pool keeps every block that a call has used, for another of the same size. */
static bool empty_pool(void) {
  pthread_mutex_lock(&lock);
  recorded = NULL;
  bool emptied = call_global(NULL, NULL, "vm.builtin.memory_manager.clear", NULL, 0);
  pthread_mutex_unlock(&lock);
  return emptied;
}

void farm_close(FarmModel* model) {
  if (model == NULL) return;
  release(&model->results);
  if (model->close.v_obj != NULL) call(NULL, NULL, model->close, NULL, 0);
  release(&model->inputs);
  release(&model->owned);
  if (model->entry.v_obj != NULL && model->engine == NULL) empty_pool();
  pthread_mutex_lock(&lock);
  open_on_gpu -= model->gpu_name[0] != '\0';
  forget_code(model);
  pthread_mutex_unlock(&lock);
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
  if (!call(NULL, &count, model->output_count, NULL, 0)) return false;
  for (int64_t i = 0; i < count.v_int64; i++) {
    if (!call(&model->results, &output, model->output, LIST(INTEGER(i))) || !append(&model->outputs, output)) {
      return false;
    }
  }
  return true;
}

static void drop_outputs(FarmModel* model) {
  release(&model->results);
  if (model->is_network) model->outputs.count = 0;
}

/* Reads an input's number and one of its axes, and gives that size. */
static int64_t next_size(const FarmModel* model, char** text, int* index, int* axis) {
  *index = (int)strtol(*text, text, 10);
  *axis = (int)strtol(*text, text, 10);
  const DLTensor* input = farm_input(model, *index);
  return input != NULL && *axis >= 0 && *axis < input->ndim ? input->shape[*axis] : -1;
}

/* A line "follows" has an axis, a constant, and then each axis that is added to that, with its factor. */
static bool sizes_agree(const FarmModel* model) {
  char* next;
  for (int line = 0; (next = (char*)farm_setting(model, "follows", line)) != NULL; line++) {
    int index, axis, other, other_axis;
    int64_t size = next_size(model, &next, &index, &axis), wanted = strtoll(next, &next, 10);
    while (*next == ' ') {
      int64_t term = next_size(model, &next, &other, &other_axis);
      wanted += term * strtoll(next, &next, 10);
    }
    if (size == wanted) continue;
    return fail("axis %d of \"%s\" has a size of %" PRId64 ", but the other sizes make that %" PRId64, axis,
                farm_input_name(model, index), size, wanted);
  }
  return true;
}

static bool call_entry(FarmModel* model) {
  TVMFFIAny result;
  drop_outputs(model);
  if (model->was_resized && !sizes_agree(model)) return false;
  model->was_resized = false;
  if (!use_threads(model) ||
      !call(&model->results, &result, model->entry, model->arguments.items, model->arguments.count)) {
    return false;
  }
  return !model->is_network || (model->engine != NULL ? add_engine_outputs(model) : add_outputs(model, result));
}

bool farm_launch(FarmModel* model) {
  if (!model->has_graph) return call_entry(model);
  pthread_mutex_lock(&lock);
  model->has_graph = recorded == model;
  bool replayed = model->has_graph && call(NULL, NULL, model->replay, NULL, 0);
  pthread_mutex_unlock(&lock);
  return model->has_graph ? replayed : call_entry(model);
}

bool farm_wait(FarmModel* model) {
  return model->device.device_type == kDLCPU ||
         call(NULL, NULL, model->sync, LIST(DEVICE(model->device), INTEGER(0)));
}

bool farm_call(FarmModel* model) { return farm_launch(model) && farm_wait(model); }

bool farm_use_graph(FarmModel* model, bool* is_graph) {
  TVMFFIAny has_graph = FALSE;
  bool launched = true;
  pthread_mutex_lock(&lock);
  if (model->is_network && model->engine == NULL && model->device.device_type == kDLCUDA && open_on_gpu == 1 &&
      farm_setting(model, "data_dependent", 0) == NULL && find_global("farm.replay.cuda", &model->replay)) {
    launched = call_global(NULL, NULL, "farm.begin_recording.cuda", NULL, 0) && call_entry(model);
    launched = call_global(NULL, &has_graph, "farm.end_recording.cuda", NULL, 0) && launched;
    recorded = model;
  }
  pthread_mutex_unlock(&lock);
  model->has_graph = *is_graph = launched && has_graph.v_int64 != 0;
  return launched && farm_wait(model);
}

static DLTensor* tensor_at(const Values* values, int index) {
  if (index >= 0 && index < values->count) return (DLTensor*)(values->items[index].v_obj + 1);
  fail("there is no tensor %d among %d", index, values->count);
  return NULL;
}

int farm_input_count(const FarmModel* model) { return model->inputs.count; }

int farm_output_count(const FarmModel* model) {
  int count = model->outputs.count;
  while (farm_setting(model, "output", count) != NULL) count++;
  return count;
}

DLTensor* farm_input(const FarmModel* model, int index) { return tensor_at(&model->inputs, index); }

DLTensor* farm_output(const FarmModel* model, int index) {
  if (model->outputs.count > 0) return tensor_at(&model->outputs, index);
  fail("the model has outputs only after a call that succeeded");
  return NULL;
}

/* `side` is "input" or "output". */
static const char* name_at(const FarmModel* model, const char* side, int index) {
  const char* name = index < 0 ? NULL : farm_setting(model, side, index);
  if (name == NULL) fail("the model has no name for %s %d", side, index);
  return name;
}

static bool find_name(const FarmModel* model, const char* side, const char* name, int* index) {
  char known[ERROR_SIZE] = "";
  const char* each;
  for (*index = 0; (each = farm_setting(model, side, *index)) != NULL; ++*index) {
    if (strcmp(each, name) == 0) return true;
    snprintf(known + strlen(known), sizeof known - strlen(known), "%s\"%s\"", *index ? ", " : "", each);
  }
  return fail("the model has no %s \"%s\", but %s", side, name, *index ? known : "none with a name");
}

const char* farm_input_name(const FarmModel* model, int index) { return name_at(model, "input", index); }
const char* farm_output_name(const FarmModel* model, int index) { return name_at(model, "output", index); }

DLTensor* farm_input_named(const FarmModel* model, const char* name) {
  int index;
  return find_name(model, "input", name, &index) ? farm_input(model, index) : NULL;
}

DLTensor* farm_output_named(const FarmModel* model, const char* name) {
  int index;
  return find_name(model, "output", name, &index) ? farm_output(model, index) : NULL;
}

/* The input's line "sizes" has its rank, and then the least and the most of each axis. */
static bool allows(const FarmModel* model, int index, int rank, const int64_t* shape) {
  const char* name = farm_input_name(model, index);
  char* next = (char*)farm_setting(model, "sizes", index);
  if (next == NULL) return fail("model.txt has no line \"sizes\" for \"%s\"", name);
  long axes = strtol(next, &next, 10);
  if (rank != axes || rank > MOST_AXES) return fail("\"%s\" has %ld axes, not %d", name, axes, rank);
  for (int axis = 0; axis < rank; axis++) {
    int64_t least = strtoll(next, &next, 10), most = strtoll(next, &next, 10);
    if (least <= shape[axis] && shape[axis] <= most) continue;
    char allowed[TEXT_SIZE];
    snprintf(allowed, sizeof allowed, least == most ? "%" PRId64 : "%" PRId64 "..%" PRId64, least, most);
    return fail("axis %d of \"%s\" was exported for a size of %s, not %" PRId64, axis, name, allowed, shape[axis]);
  }
  return true;
}

DLTensor* farm_resize(FarmModel* model, const char* name, int rank, const int64_t* shape) {
  int index;
  if (!find_name(model, "input", name, &index) || !allows(model, index, rank, shape)) return NULL;
  DLTensor* old = farm_input(model, index);
  TVMFFIAny sizes[MOST_AXES], tensor;
  bool is_same = true;
  for (int axis = 0; axis < rank; axis++) {
    sizes[axis] = INTEGER(shape[axis]);
    is_same = is_same && shape[axis] == old->shape[axis];
  }
  if (is_same) return old;
  if (!allocate(model, NULL, &tensor, old->dtype, sizes, rank)) return NULL;
  model->has_graph = false;
  model->was_resized = true;
  ffi.TVMFFIObjectDecRef(model->inputs.items[index].v_obj);
  /* Only a network has ranges, and its arguments start with its inputs. */
  model->inputs.items[index] = model->arguments.items[index] = tensor;
  return farm_input(model, index);
}

bool farm_seed(FarmModel* model, uint64_t seed) {
  if (model->random_state.v_obj == NULL) {
    return model->engine == NULL || farm_setting(model, "random", 0) == NULL ||
           fail("%s has no call that seeds a model; give its random nodes a `seed`", model->engine);
  }
  const uint32_t state[] = {(uint32_t)seed, (uint32_t)(seed >> WORD_BITS), 0, 0};
  return farm_write((DLTensor*)(model->random_state.v_obj + 1), state, sizeof state);
}

bool farm_reset(FarmModel* model) {
  if (model->reset.v_obj == NULL) return true;
  drop_outputs(model);
  return call(NULL, NULL, model->reset, NULL, 0);
}

int farm_threads(const FarmModel* model) { return model->threads; }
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
