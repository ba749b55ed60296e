// Passing values and errors between TVM and the plug-in.
#pragma once

#include "tvm_classes.h"

extern "C" {
#include "../error.h"
#include "../runtime/gpu.h"
}

// A virtual method reports last_error() by throwing. It must hold nothing that needs cleaning up.
[[noreturn]] void throw_last_error();
void require(bool succeeded);

// A function that TVM calls through its C interface returns one of these instead.
constexpr int CALL_SUCCEEDED = 0;
constexpr int CALL_FAILED = -1;
int report_last_error();
int report_no_host_memory();

// Reads a string or bytes in whichever of TVM's three forms it comes; false if it is neither.
bool view_bytes(const TVMFFIAny& value, TVMFFIByteArray* bytes);

TVMFFIAny integer_value(uint64_t number);
TVMFFIAny text_value(const char* text);
TVMFFIAny object_value(TVMFFIObject* object);

// Calls the global function of that name without arguments. Returns nullptr, having failed, if it cannot.
TVMFFIObjectHandle make_empty(const char* constructor);

// Registers `function` as PREFIX followed by DEVICE_KIND.
void register_for_device(const char* prefix, TVMFFISafeCallType function);
