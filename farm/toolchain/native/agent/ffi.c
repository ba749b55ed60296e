#include "ffi.h"

#include <dlfcn.h>
#include <string.h>

#include "agent.h"

#define LOOK_UP(name) ffi.name = (__typeof__(name)*)symbol(#name);

struct Ffi ffi;

void look_up_ffi(void) { FFI_FUNCTIONS(LOOK_UP) }

void* symbol(const char* name) {
  void* address = dlsym(RTLD_DEFAULT, name);
  if (address == NULL) fail("the TVM libraries lack %s: they must be those of TVM 0.27", name);
  return address;
}

TVMFFIByteArray text_of(const char* text) { return (TVMFFIByteArray){text, strlen(text)}; }

void check(int status) {
  if (status == 0) return;
  TVMFFIObjectHandle error;
  ffi.TVMFFIErrorMoveFromRaised(&error);
  const TVMFFIErrorCell* cell = (const TVMFFIErrorCell*)((TVMFFIObject*)error + 1);
  fail("%.*s", (int)cell->message.size, cell->message.data);
}

int raise_error(const char* message) {
  ffi.TVMFFIErrorSetRaisedFromCStr("RuntimeError", message);
  return RAISED;
}

int raise_out_of_memory(const char* message) {
  note_out_of_memory();
  ffi.TVMFFIErrorSetRaisedFromCStr("MemoryError", message);
  return RAISED;
}

bool bytes_of(const TVMFFIAny* value, TVMFFIByteArray* bytes) {
  switch (value->type_index) {
    case kTVMFFIRawStr:
      *bytes = text_of(value->v_c_str);
      return true;
    case kTVMFFIByteArrayPtr:
      *bytes = *(const TVMFFIByteArray*)value->v_ptr;
      return true;
    case kTVMFFISmallStr:
    case kTVMFFISmallBytes:
      *bytes = (TVMFFIByteArray){value->v_bytes, value->small_str_len};
      return true;
    case kTVMFFIStr:
    case kTVMFFIBytes:
      *bytes = *(const TVMFFIByteArray*)(value->v_obj + 1);
      return true;
    default:
      return false;
  }
}

TVMFFIObjectHandle global(const char* name) {
  TVMFFIByteArray key = text_of(name);
  TVMFFIObjectHandle function;
  check(ffi.TVMFFIFunctionGetGlobal(&key, &function));
  if (function == NULL) fail("the TVM libraries lack %s: build them with USE_RPC=ON", name);
  return function;
}

TVMFFIAny function_of(TVMFFISafeCallType body) {
  TVMFFIObjectHandle function;
  check(ffi.TVMFFIFunctionCreate(NULL, body, NULL, &function));
  return (TVMFFIAny){.type_index = kTVMFFIFunction, .v_obj = function};
}

void publish(const char* name, TVMFFISafeCallType body) {
  TVMFFIByteArray key = text_of(name);
  check(ffi.TVMFFIFunctionSetGlobal(&key, function_of(body).v_obj, true));
}

const DLTensor* tensor_of(const TVMFFIAny* value) {
  if (value->type_index == kTVMFFIDLTensorPtr) return value->v_ptr;
  return value->type_index == kTVMFFITensor ? (const DLTensor*)(value->v_obj + 1) : NULL;
}
