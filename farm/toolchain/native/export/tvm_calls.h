/* A part of farm_model.c: calls to TVM through its C interface, and the reason when one fails. */
#ifndef FARM_TVM_CALLS_H
#define FARM_TVM_CALLS_H

#include <dlfcn.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/c_api.h>

enum { ERROR_SIZE = 4096 };

typedef struct {
  TVMFFIAny* items;
  int count;
} Values;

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

/* Empty for a value of another type. */
static TVMFFIByteArray text_in(const TVMFFIAny* value) {
  if (value->type_index == kTVMFFIStr) return *(const TVMFFIByteArray*)(value->v_obj + 1);
  return (TVMFFIByteArray){value->v_bytes, value->type_index == kTVMFFISmallStr ? value->small_str_len : 0};
}

#endif
