// Chooses an OpenCL device among all libraries and platforms, and reads its facts.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../discovery/device.h"
#include "../error.h"
#include "opencl_api.h"

const char DEVICE_KIND[] = "opencl";

enum { MAX_PLATFORMS = 16, MAX_DEVICES = 64, REASON_BYTES = 512 };

// Many boards have Arm's driver without the file that tells the ICD loader about it.
static const char* const LIBRARIES[] = {
    "libOpenCL.so.1", "libOpenCL.so", "libmali.so.1", "libmali.so", "libMali.so", "libGLES_mali.so", NULL,
};

// One library's devices, with the GPUs first.
typedef struct {
  cl_platform_id platforms[MAX_DEVICES];
  cl_device_id devices[MAX_DEVICES];
  cl_uint count;
  cl_uint gpus;
} Devices;

static cl_uint smaller(cl_uint a, cl_uint b) { return a < b ? a : b; }

static void add_devices(Devices* list, cl_ulong types) {
  cl_platform_id platforms[MAX_PLATFORMS];
  cl_uint platform_count = 0;
  // Having no platform, or no device of these types, is reported as an error.
  if (cl.clGetPlatformIDs(MAX_PLATFORMS, platforms, &platform_count) != CL_SUCCESS) {
    return;
  }
  for (cl_uint p = 0; p < smaller(platform_count, MAX_PLATFORMS) && list->count < MAX_DEVICES; p++) {
    cl_uint room = MAX_DEVICES - list->count;
    cl_uint count = 0;
    if (cl.clGetDeviceIDs(platforms[p], types, room, &list->devices[list->count], &count) != CL_SUCCESS) {
      continue;
    }
    for (cl_uint d = 0; d < smaller(count, room); d++) {
      list->platforms[list->count++] = platforms[p];
    }
  }
}

static Devices list_devices(void) {
  Devices list = {0};
  add_devices(&list, CL_DEVICE_TYPE_GPU);
  list.gpus = list.count;
  add_devices(&list, CL_DEVICE_TYPE_CPU);
  return list;
}

// Loads the first library that has a GPU, or else the first that has any device.
static bool load_best_library(const char* const* libraries, Devices* best) {
  OpenCl chosen = {0};
  bool loaded = false;
  char reason[REASON_BYTES] = "";
  for (size_t i = 0; libraries[i] != NULL && best->gpus == 0; i++) {
    if (!opencl_load(libraries[i])) {
      // A library that is there but cannot be loaded says more than one that is absent.
      bool absent = strncmp(last_error(), libraries[i], strlen(libraries[i])) == 0 &&
                    strstr(last_error(), "cannot open shared object file") != NULL;
      if (reason[0] == '\0' || !absent) {
        snprintf(reason, sizeof reason, "%s", last_error());
      }
      continue;
    }
    Devices list = list_devices();
    if (list.gpus > 0 || best->count == 0) {
      *best = list;
      chosen = cl;
    }
    loaded = true;
  }
  cl = chosen;
  return loaded || fail(
                       "no OpenCL library (%s). Install the GPU's driver (libmali on a Mali board) and "
                       "ocl-icd-libopencl1, or name the library in env: {FARM_GPU_LIBRARY: PATH}.",
                       reason);
}

// The caller frees it.
static char* read_text(cl_uint what) {
  size_t size = 0;
  if (!OPENCL_CALL(clGetDeviceInfo, cl.device, what, 0, NULL, &size)) {
    return NULL;
  }
  char* text = calloc(size + 1, 1);
  if (text == NULL) {
    fail("the host has no memory left to describe the GPU");
  } else if (!OPENCL_CALL(clGetDeviceInfo, cl.device, what, size, text, NULL)) {
    free(text);
    return NULL;
  }
  return text;
}

static bool read_fact(cl_uint what, char fact[FACT_BYTES]) {
  char* text = read_text(what);
  if (text == NULL) {
    return false;
  }
  snprintf(fact, FACT_BYTES, "%s", text);
  free(text);
  return true;
}

static bool read_extensions(Facts* facts) {
  char* extensions = read_text(CL_DEVICE_EXTENSIONS);
  if (extensions == NULL) {
    return false;
  }
  facts->float16 = strstr(extensions, "cl_khr_fp16") != NULL;
  facts->float64 = strstr(extensions, "cl_khr_fp64") != NULL;
  free(extensions);
  return true;
}

#define READ_NUMBER(what, number) OPENCL_CALL(clGetDeviceInfo, cl.device, what, sizeof number, &number, NULL)

static bool read_facts(Facts* facts) {
  size_t work_group = 0;
  cl_uint units = 0;
  cl_ulong type = 0;
  bool read = read_fact(CL_DEVICE_NAME, facts->name) &&
              read_fact(CL_DEVICE_VENDOR, facts->vendor) &&
              read_fact(CL_DRIVER_VERSION, facts->driver) &&
              read_extensions(facts) &&
              READ_NUMBER(CL_DEVICE_GLOBAL_MEM_SIZE, facts->memory_bytes) &&
              READ_NUMBER(CL_DEVICE_MAX_MEM_ALLOC_SIZE, facts->max_allocation_bytes) &&
              READ_NUMBER(CL_DEVICE_LOCAL_MEM_SIZE, facts->max_shared_memory_bytes) &&
              READ_NUMBER(CL_DEVICE_MAX_WORK_GROUP_SIZE, work_group) &&
              READ_NUMBER(CL_DEVICE_MAX_COMPUTE_UNITS, units) &&
              READ_NUMBER(CL_DEVICE_TYPE, type);
  facts->max_threads_per_block = work_group;
  facts->compute_units = units;
  facts->is_cpu = (type & CL_DEVICE_TYPE_GPU) == 0;
  // OpenCL promises no threads in lock-step.
  facts->warp_size = 1;
  return read;
}

static bool refuse_cpu(cl_device_id device) {
  char name[FACT_BYTES];
  cl.device = device;
  if (!read_fact(CL_DEVICE_NAME, name)) {
    return false;
  }
  return fail(
      "no OpenCL GPU (found only \"%s\", a CPU). Install the GPU's driver (libmali on a Mali "
      "board), or set allow_cpu_opencl: true.",
      name);
}

bool device_find(const Settings* settings, Facts* facts) {
  // Mesa lists no Mali unless it is asked to.
  setenv("RUSTICL_ENABLE", "panfrost", /*overwrite=*/0);
  const char* const named[] = {settings->library, NULL};
  Devices list = {0};
  if (!load_best_library(settings->library != NULL ? named : LIBRARIES, &list)) {
    return false;
  }
  if (list.count == 0) {
    return fail(
        "no OpenCL GPU (the OpenCL library lists no device). Install the GPU's driver (libmali on a Mali "
        "board), and let this login use its device file (/dev/mali0 or /dev/dri: group video or render).");
  }
  cl_uint usable = settings->allow_cpu ? list.count : list.gpus;
  if (usable == 0) {
    return refuse_cpu(list.devices[0]);
  }
  if (settings->index >= usable) {
    return fail("no OpenCL GPU with index %u (found %u). Set index to at most %u.", settings->index, usable,
                usable - 1);
  }
  cl.platform = list.platforms[settings->index];
  cl.device = list.devices[settings->index];
  return read_facts(facts);
}
