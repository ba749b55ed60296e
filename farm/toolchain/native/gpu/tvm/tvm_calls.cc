#include "tvm_calls.h"

#include <stdio.h>
#include <string.h>

namespace {

constexpr size_t NAME_BYTES = 64;

TVMFFIByteArray span(const char* text) { return {text, strlen(text)}; }

// TVM's RPC passes on an error's message but not its kind, so the agent is told, where there is one.
const char* reported_kind() {
  if (!take_memory_blame()) {
    return "RuntimeError";
  }
  TVMFFIByteArray name = span("farm.note_out_of_memory");
  TVMFFIObjectHandle note = nullptr;
  TVMFFIAny nothing = {};
  if (TVMFFIFunctionGetGlobal(&name, &note) == CALL_SUCCEEDED && note != nullptr) {
    TVMFFIFunctionCall(note, nullptr, 0, &nothing);
    TVMFFIObjectDecRef(note);
  }
  return "MemoryError";
}

}  // namespace

void throw_last_error() {
  reported_kind();
  std::__throw_runtime_error(last_error());
}

void require(bool succeeded) {
  if (!succeeded) {
    throw_last_error();
  }
}

int report_last_error() {
  TVMFFIErrorSetRaisedFromCStr(reported_kind(), last_error());
  return CALL_FAILED;
}

int report_no_host_memory() {
  fail("the host has no memory left for the GPU plug-in");
  blame_memory();
  return report_last_error();
}

bool view_bytes(const TVMFFIAny& value, TVMFFIByteArray* bytes) {
  switch (value.type_index) {
    case kTVMFFISmallStr:
    case kTVMFFISmallBytes:
      *bytes = TVMFFISmallBytesGetContentByteArray(&value);
      return true;
    case kTVMFFIStr:
    case kTVMFFIBytes:
      *bytes = *TVMFFIBytesGetByteArrayPtr(value.v_obj);
      return true;
    case kTVMFFIByteArrayPtr:
      *bytes = *static_cast<const TVMFFIByteArray*>(value.v_ptr);
      return true;
    default:
      return false;
  }
}

TVMFFIAny integer_value(uint64_t number) {
  TVMFFIAny value = {};
  value.type_index = kTVMFFIInt;
  value.v_int64 = static_cast<int64_t>(number);
  return value;
}

TVMFFIAny text_value(const char* text) {
  TVMFFIAny value = {};
  TVMFFIByteArray bytes = span(text);
  require(TVMFFIStringFromByteArray(&bytes, &value) == CALL_SUCCEEDED || fail("TVM cannot make a string"));
  return value;
}

TVMFFIAny object_value(TVMFFIObject* object) {
  TVMFFIAny value = {};
  value.type_index = object->type_index;
  value.v_obj = object;
  return value;
}

TVMFFIObjectHandle make_empty(const char* constructor) {
  TVMFFIByteArray name = span(constructor);
  TVMFFIObjectHandle function = nullptr;
  TVMFFIAny result = {};
  bool made = TVMFFIFunctionGetGlobal(&name, &function) == CALL_SUCCEEDED && function != nullptr &&
              TVMFFIFunctionCall(function, nullptr, 0, &result) == CALL_SUCCEEDED;
  TVMFFIObjectDecRef(function);
  if (!made) {
    fail("TVM cannot make an %s", constructor);
    return nullptr;
  }
  return result.v_obj;
}

void register_for_device(const char* prefix, TVMFFISafeCallType function) {
  char text[NAME_BYTES];
  snprintf(text, sizeof text, "%s%s", prefix, DEVICE_KIND);
  TVMFFIByteArray name = span(text);
  TVMFFIObjectHandle handle = nullptr;
  if (TVMFFIFunctionCreate(nullptr, function, nullptr, &handle) != CALL_SUCCEEDED ||
      TVMFFIFunctionSetGlobal(&name, handle, /*allow_override=*/1) != CALL_SUCCEEDED) {
    // This runs while the plug-in is being loaded, when there is no caller to tell.
    fprintf(stderr, "the farm's GPU plug-in cannot register %s\n", text);
  }
  TVMFFIObjectDecRef(handle);
}
