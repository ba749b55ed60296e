/* Times calls as an application makes them: by the host's clock, waiting for each, and perhaps at a fixed
 * rate or with copies to and from the GPU. Between calls it can restore what they change in place. */
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <time.h>

#include "agent.h"
#include "ffi.h"

static const double kNanoseconds = 1e9;

typedef struct Copy {
  struct Copy* next;
  bool is_input;
  TVMFFIObjectHandle function;
  TVMFFIAny arguments[3];
} Copy;

typedef struct {
  TVMFFIObjectHandle function, wait;
  TVMFFIAny* arguments;
  int count;
  DLDevice device;
} Call;

typedef struct Restore {
  struct Restore* next;
  TVMFFIAny original_and_argument[2];
} Restore;

static Copy* copies;
static Restore* restores;

static int invoke(TVMFFIObjectHandle function, TVMFFIAny* arguments, int count) {
  TVMFFIAny result = {.type_index = kTVMFFINone};
  int status = ffi.TVMFFIFunctionCall(function, arguments, count, &result);
  if (status == 0 && result.type_index >= kTVMFFIStaticObjectBegin) ffi.TVMFFIObjectDecRef(result.v_obj);
  return status;
}

/* Takes a GPU's tensor, and whether it is an input. It gets a buffer on the host, which starts as a copy. */
static int copy_each_call(void* self, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) {
  const DLTensor* tensor = count == 2 ? tensor_of(arguments) : NULL;
  if (tensor == NULL || tensor->byte_offset != 0) return raise_error("copy_each_call takes a whole tensor");
  size_t size = tensor_size(tensor);
  if (size == 0) return 0;
  DLManagedTensor* view = view_without_offset(tensor);
  void* buffer = malloc(size);
  Copy* copy = malloc(sizeof *copy);
  if (view == NULL || buffer == NULL || copy == NULL) return raise_out_of_memory("out of memory for a copy");
  bool is_input = arguments[1].v_int64;
  *copy = (Copy){
      copies,
      is_input,
      global(is_input ? "runtime.TVMTensorCopyFromBytes" : "runtime.TVMTensorCopyToBytes"),
      {
          {.type_index = kTVMFFIDLTensorPtr, .v_ptr = &view->dl_tensor},
          {.type_index = kTVMFFIOpaquePtr, .v_ptr = buffer},
          {.type_index = kTVMFFIInt, .v_uint64 = size},
      },
  };
  copies = copy;
  return invoke(global("runtime.TVMTensorCopyToBytes"), copy->arguments, COUNT(copy->arguments));
}

static int make_copies(bool of_inputs) {
  for (Copy* copy = copies; copy != NULL; copy = copy->next) {
    if (copy->is_input == of_inputs && invoke(copy->function, copy->arguments, COUNT(copy->arguments)) != 0) {
      return RAISED;
    }
  }
  return 0;
}

/* Takes a tensor's original values, and the tensor that gets them back before each call. */
static int restore_each_call(void* self, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) {
  if (count != 2) return raise_error("restore_each_call takes two tensors");
  Restore* restore = malloc(sizeof *restore);
  if (restore == NULL) return raise_out_of_memory("out of memory for a copy");
  for (int i = 0; i < count; i++) {
    DLManagedTensor* view = tensor_of(&arguments[i]) ? view_without_offset(tensor_of(&arguments[i])) : NULL;
    if (view == NULL) return raise_error("restore_each_call takes two tensors");
    restore->original_and_argument[i] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = &view->dl_tensor};
  }
  restore->next = restores;
  restores = restore;
  return 0;
}

static int restore_arguments(void) {
  for (Restore* each = restores; each != NULL; each = each->next) {
    TVMFFIAny* tensors = each->original_and_argument;
    DLDevice device = tensor_of(tensors)->device;
    TVMFFIAny stream[] = {{.type_index = kTVMFFIDevice, .v_device = device}, {.type_index = kTVMFFIInt}};
    if (invoke(global("runtime.TVMTensorCopyFromTo"), tensors, COUNT(each->original_and_argument)) != 0 ||
        invoke(global("runtime.Device_StreamSync"), stream, COUNT(stream)) != 0) {
      return RAISED;
    }
  }
  return 0;
}

/* TVM's timer calls this after its warm-up and outside its clock, with arguments that mean nothing here. */
static int before_sample(void* self, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) {
  stop_varying_placement();
  return restore_arguments();
}

static int stop_copying(void* self, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) {
  copies = NULL;
  restores = NULL;
  return 0;
}

static bool completes(const Call* call) {
  TVMFFIAny stream[] = {{.type_index = kTVMFFIDevice, .v_device = call->device}, {.type_index = kTVMFFIInt}};
  return make_copies(true) == 0 && invoke(call->function, call->arguments, call->count) == 0 &&
         (call->device.device_type == kDLCPU || invoke(call->wait, stream, COUNT(stream)) == 0) &&
         make_copies(false) == 0;
}

static void sleep_for(double seconds) {
  if (seconds <= 0) return;
  struct timespec left = {(time_t)seconds, (long)((seconds - (double)(time_t)seconds) * kNanoseconds)};
  while (nanosleep(&left, &left) != 0 && errno == EINTR) continue;
}

/* `found` gets each call's seconds, and then how many calls ran into the next period. */
static bool time_calls(const Call* call, double period, int count, double* found) {
  double due = now() + period;
  found[count] = 0;
  for (int i = 0; i < count; i++) {
    if (restore_arguments() != 0) return false;
    sleep_for(due - now());
    double start = now();
    if (!completes(call)) return false;
    double end = now();
    found[i] = end - start;
    if (period <= 0) continue;
    /* Calls that fell due meanwhile are dropped, as a camera's frames would be. */
    int64_t dropped = (int64_t)((end - due) / period);
    found[count] += dropped > 0;
    due += (double)(dropped + 1) * period;
  }
  return true;
}

/* Takes a module or none, its function's or a global one's name, the device's type and index, the seconds
 * from one call to the next or 0, the number of calls, and the function's arguments. */
static int host_timer(void* self, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) {
  enum { MODULE, NAME, TYPE, INDEX, PERIOD, CALLS, FIRST };
  TVMFFIByteArray name;
  if (count < FIRST || !bytes_of(&arguments[NAME], &name) || arguments[PERIOD].type_index != kTVMFFIFloat ||
      arguments[CALLS].v_int64 < 1 || arguments[CALLS].v_int64 >= INT_MAX) {
    return raise_error("host_timer was given the wrong arguments");
  }
  TVMFFIAny query[] = {arguments[MODULE], arguments[NAME], {.type_index = kTVMFFIBool, .v_int64 = true}};
  TVMFFIAny function = {.type_index = kTVMFFINone};
  check(arguments[MODULE].type_index == kTVMFFINone
            ? ffi.TVMFFIFunctionGetGlobal(&name, &function.v_ptr)
            : ffi.TVMFFIFunctionCall(global("ffi.ModuleGetFunction"), query, COUNT(query), &function));
  if (function.v_ptr == NULL) return raise_error("the module has no such function");
  DLDevice device = {(DLDeviceType)arguments[TYPE].v_int64, (int32_t)arguments[INDEX].v_int64};
  Call call = {function.v_obj, global("runtime.Device_StreamSync"), (TVMFFIAny*)arguments + FIRST, count - FIRST,
               device};
  int calls = (int)arguments[CALLS].v_int64;
  size_t size = ((size_t)calls + 1) * sizeof(double);
  double* found = malloc(size);
  if (found == NULL) return raise_out_of_memory("out of memory for the samples");
  int status = time_calls(&call, arguments[PERIOD].v_float64, calls, found)
                   ? ffi.TVMFFIBytesFromByteArray(&(TVMFFIByteArray){(const char*)found, size}, result)
                   : RAISED;
  free(found);
  return status;
}

void publish_host_timer(void) {
  publish("farm.copy_each_call", copy_each_call);
  publish("farm.restore_each_call", restore_each_call);
  publish("farm.before_sample", before_sample);
  publish("farm.stop_copying", stop_copying);
  publish("farm.host_timer", host_timer);
}
