// Stands in for libcuda.so.1 with two GPUs, of compute capability 8.7 and 9.0. It is compiled against
// NVIDIA's header, so it has the symbols that the header's names stand for, and it keeps the rules of
// NVIDIA's documentation. It reads each kernel's parameter sizes from the real cubin, and runs the
// kernel if tests/gpu/emulator/nvcc.py has put a host library after that.
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <elf.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#include "emulation.h"
#include "record.h"

enum { GPUS = 2, THREADS = 1024, WARP = 32, UNITS = 16 };
enum { SHARED_BYTES = 48 * 1024, SHARED_BYTES_ON_REQUEST = 163 * 1024 };
enum { MAX_BUFFERS = 4096, MAX_PARAMETERS = 64, NAME_BYTES = 256, MESSAGE_BYTES = 1024 };

// A cubin's section .nv.info.KERNEL is a list of these; one of format SIZED is followed by `size` bytes.
typedef struct {
  uint8_t format;
  uint8_t attribute;
  uint16_t size;
} Note;

typedef struct {
  uint32_t index;
  uint16_t ordinal;
  uint16_t offset;
  uint32_t flags;
} Parameter;

enum { SIZED = 4, PARAMETER_ATTRIBUTE = 0x17, PARAMETER_SIZE_SHIFT = 18 };

struct CUfunc_st {
  char name[NAME_BYTES];
  int shared_bytes_allowed;
  size_t parameter_bytes[MAX_PARAMETERS];
  Entry entry;
};

struct CUmod_st {
  const char* image;
  void* host_library;
};

typedef struct Launch {
  struct Launch* next;
  CUfunction function;
  Index grid, block;
  unsigned shared_bytes;
  uint64_t values[MAX_PARAMETERS];
} Launch;

// A stream, a graph and an executable graph are each a list of launches.
typedef struct {
  Launch* first;
  Launch** end;
} Launches;

static const char HOST_MARK[] = "farm-host-kernels";
static char fault[MESSAGE_BYTES];
static bool capturing;

static const int CAPABILITIES[GPUS][2] = {{8, 7}, {9, 0}};
static bool started;
static char contexts[GPUS];
static _Thread_local CUcontext current;
static void* buffers[MAX_BUFFERS];
static size_t buffer_count;

#define REQUIRE(condition, status)         \
  do {                                     \
    if (planned_status(__func__) != 0) {   \
      return planned_status(__func__);     \
    }                                      \
    if (!(condition)) {                    \
      return status;                       \
    }                                      \
  } while (0)
#define REQUIRE_START() REQUIRE(started, CUDA_ERROR_NOT_INITIALIZED)
// A kernel's fault ends the context: every later call reports it.
#define REQUIRE_CONTEXT_OR_CAPTURE()                   \
  REQUIRE(current != NULL, CUDA_ERROR_INVALID_CONTEXT); \
  REQUIRE(fault[0] == '\0', CUDA_ERROR_ILLEGAL_ADDRESS)
#define REQUIRE_CONTEXT()       \
  REQUIRE_CONTEXT_OR_CAPTURE(); \
  REQUIRE(!capturing, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)

CUresult cuGetErrorName(CUresult status, const char** name) {
#define NAME(known) \
  case known: *name = #known; return CUDA_SUCCESS
  switch (status) {
    NAME(CUDA_ERROR_INVALID_VALUE);
    NAME(CUDA_ERROR_OUT_OF_MEMORY);
    NAME(CUDA_ERROR_NOT_INITIALIZED);
    NAME(CUDA_ERROR_NO_DEVICE);
    NAME(CUDA_ERROR_INVALID_IMAGE);
    NAME(CUDA_ERROR_INVALID_CONTEXT);
    NAME(CUDA_ERROR_NOT_FOUND);
    NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
    NAME(CUDA_ERROR_NOT_SUPPORTED);
    default: *name = NULL; return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuGetErrorString(CUresult status, const char** text) {
  *text = fault[0] ? fault : "as the stand-in says";
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
  record("start\n");
  REQUIRE(flags == 0, CUDA_ERROR_INVALID_VALUE);
  started = true;
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = atoi(setting("STANDIN_DRIVER", "12020"));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  REQUIRE_START();
  *count = GPUS;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  REQUIRE_START();
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int room, CUdevice device) {
  REQUIRE_START();
  snprintf(name, (size_t)room, "Stand-in %d", device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  REQUIRE_START();
  *bytes = memory_bytes();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute what, CUdevice device) {
  REQUIRE_START();
  switch (what) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = CAPABILITIES[device][0]; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = CAPABILITIES[device][1]; break;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = THREADS; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: *value = SHARED_BYTES; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = SHARED_BYTES_ON_REQUEST; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = UNITS; break;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *value = WARP; break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  REQUIRE_START();
  record("context %d\n", device);
  *context = (CUcontext)&contexts[device];
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  REQUIRE_START();
  current = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) {
  REQUIRE_CONTEXT();
  record("wait\n");
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* buffer, size_t size) {
  REQUIRE_CONTEXT();
  REQUIRE(size > 0, CUDA_ERROR_INVALID_VALUE);
  void* memory = emulate_allocate(size);
  REQUIRE(memory != NULL && buffer_count < MAX_BUFFERS, CUDA_ERROR_OUT_OF_MEMORY);
  record("allocate %zu\n", size);
  buffers[buffer_count++] = memory;
  *buffer = (uintptr_t)memory;
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr buffer) {
  REQUIRE_CONTEXT();
  record("free\n");
  emulate_free((void*)buffer);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  REQUIRE_CONTEXT();
  REQUIRE(emulate_holds((void*)to, size), CUDA_ERROR_INVALID_VALUE);
  memcpy((void*)to, from, size);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
  REQUIRE_CONTEXT();
  REQUIRE(emulate_holds((void*)from, size), CUDA_ERROR_INVALID_VALUE);
  memcpy(to, (void*)from, size);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t size) {
  REQUIRE_CONTEXT();
  memcpy((void*)to, (void*)from, size);
  return CUDA_SUCCESS;
}

static void* load_host_library(const char* image) {
  const Elf64_Ehdr* header = (const Elf64_Ehdr*)image;
  size_t programs = header->e_phoff + (size_t)header->e_phnum * header->e_phentsize;
  size_t sections = header->e_shoff + (size_t)header->e_shnum * header->e_shentsize;
  const char* rest = image + (programs > sections ? programs : sections);
  if (strncmp(rest, HOST_MARK, strlen(HOST_MARK)) != 0) {
    return NULL;
  }
  uint64_t size = 0;
  memcpy(&size, rest + strlen(HOST_MARK), sizeof size);
  int file = memfd_create("kernels", 0);
  char path[NAME_BYTES];
  snprintf(path, sizeof path, "/proc/self/fd/%d", file);
  bool written = write(file, rest + strlen(HOST_MARK) + sizeof size, size) == (ssize_t)size;
  void* library = written ? dlopen(path, RTLD_NOW) : NULL;
  if (library == NULL) {
    snprintf(fault, sizeof fault, "the host library cannot be loaded: %s", dlerror());
  }
  return library;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  REQUIRE_CONTEXT();
  const Elf64_Ehdr* header = image;
  REQUIRE(memcmp(image, ELFMAG, SELFMAG) == 0 && header->e_machine == EM_CUDA, CUDA_ERROR_INVALID_IMAGE);
  record("load\n");
  *module = malloc(sizeof **module);
  **module = (struct CUmod_st){image, load_host_library(image)};
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  REQUIRE_CONTEXT();
  record("unload\n");
  return CUDA_SUCCESS;
}

static const Elf64_Shdr* find_section(const char* image, const char* name) {
  const Elf64_Ehdr* header = (const Elf64_Ehdr*)image;
  const Elf64_Shdr* sections = (const Elf64_Shdr*)(image + header->e_shoff);
  const char* names = image + sections[header->e_shstrndx].sh_offset;
  for (int i = 0; i < header->e_shnum; i++) {
    if (strcmp(names + sections[i].sh_name, name) == 0) {
      return &sections[i];
    }
  }
  return NULL;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  REQUIRE_CONTEXT();
  char section_name[NAME_BYTES];
  snprintf(section_name, sizeof section_name, ".nv.info.%s", name);
  const Elf64_Shdr* section = find_section(module->image, section_name);
  REQUIRE(section != NULL, CUDA_ERROR_NOT_FOUND);
  *function = calloc(1, sizeof **function);
  REQUIRE(*function != NULL, CUDA_ERROR_OUT_OF_MEMORY);
  snprintf((*function)->name, NAME_BYTES, "%s", name);
  (*function)->shared_bytes_allowed = SHARED_BYTES;
  snprintf(section_name, sizeof section_name, "emulate_%s", name);
  (*function)->entry = module->host_library != NULL ? dlsym(module->host_library, section_name) : NULL;
  const char* notes = module->image + section->sh_offset;
  for (size_t at = 0; at < section->sh_size;) {
    const Note* note = (const Note*)(notes + at);
    if (note->attribute == PARAMETER_ATTRIBUTE) {
      const Parameter* parameter = (const Parameter*)(note + 1);
      (*function)->parameter_bytes[parameter->ordinal] = parameter->flags >> PARAMETER_SIZE_SHIFT;
    }
    at += sizeof *note + (note->format == SIZED ? note->size : 0);
  }
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute what, int value) {
  REQUIRE_CONTEXT();
  if (what == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    REQUIRE(value <= SHARED_BYTES_ON_REQUEST, CUDA_ERROR_INVALID_VALUE);
    function->shared_bytes_allowed = value;
  }
  return CUDA_SUCCESS;
}

// A pointer is written as its buffer's number, and any other value as its bytes in hexadecimal.
static void record_argument(const unsigned char* bytes, size_t size) {
  for (size_t i = 0; i < buffer_count && size == sizeof(void*); i++) {
    if (memcmp(bytes, &buffers[i], size) == 0) {
      record(" buffer%zu", i);
      return;
    }
  }
  record(" ");
  for (size_t i = 0; i < size; i++) {
    record("%02x", bytes[i]);
  }
}

// As on a GPU, a fault is reported by the next call.
static void run(Launch* launch) {
  void* arguments[MAX_PARAMETERS];
  for (int i = 0; i < MAX_PARAMETERS; i++) {
    arguments[i] = &launch->values[i];
  }
  Entry entry = launch->function->entry;
  const char* why = entry == NULL || fault[0]
                        ? NULL
                        : emulate_launch(entry, arguments, launch->grid, launch->block, launch->shared_bytes);
  if (why != NULL) {
    snprintf(fault, sizeof fault, "in %s, %s", launch->function->name, why);
  }
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
                        unsigned threads_x, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                        CUstream stream, void** arguments, void** extra) {
  REQUIRE_CONTEXT_OR_CAPTURE();
  REQUIRE(capturing == (stream != NULL), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  unsigned threads = threads_x * threads_y * threads_z;
  REQUIRE(blocks_x > 0 && blocks_y > 0 && blocks_z > 0, CUDA_ERROR_INVALID_VALUE);
  REQUIRE(threads > 0 && threads <= THREADS, CUDA_ERROR_INVALID_VALUE);
  REQUIRE((int)shared_bytes <= function->shared_bytes_allowed, CUDA_ERROR_INVALID_VALUE);
  record("%s %s %ux%ux%u %ux%ux%u %u", capturing ? "capture" : "launch", function->name, blocks_x, blocks_y,
         blocks_z, threads_x, threads_y, threads_z, shared_bytes);
  Launch launch = {NULL, function, {blocks_x, blocks_y, blocks_z}, {threads_x, threads_y, threads_z}, shared_bytes};
  for (int i = 0; function->parameter_bytes[i] > 0; i++) {
    record_argument(arguments[i], function->parameter_bytes[i]);
    memcpy(&launch.values[i], arguments[i], function->parameter_bytes[i]);
  }
  record("\n");
  if (capturing) {
    Launches* captured = (Launches*)stream;
    *captured->end = memcpy(malloc(sizeof launch), &launch, sizeof launch);
    captured->end = &(*captured->end)->next;
  } else {
    run(&launch);
  }
  return CUDA_SUCCESS;
}

// TVM's own runtime launches through this.
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra) {
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                        config->blockDimY, config->blockDimZ, config->sharedMemBytes, config->hStream,
                        arguments, extra);
}

// Lists are never freed, so a graph outlives its stream and an executable graph its graph.
CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  REQUIRE_CONTEXT();
  *stream = calloc(1, sizeof(Launches));
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  REQUIRE_CONTEXT();
  REQUIRE(stream != NULL, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  Launches* captured = (Launches*)stream;
  *captured = (Launches){NULL, &captured->first};
  capturing = true;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  REQUIRE(capturing, CUDA_ERROR_ILLEGAL_STATE);
  capturing = false;
  *graph = (CUgraph)stream;
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* ready, CUgraph graph, unsigned long long flags) {
  REQUIRE_CONTEXT();
  *ready = (CUgraphExec)graph;
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  REQUIRE_CONTEXT();
  record("graph\n");
  for (Launch* launch = ((Launches*)graph)->first; launch != NULL; launch = launch->next) {
    run(launch);
  }
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) { return CUDA_SUCCESS; }
CUresult cuGraphDestroy(CUgraph graph) { return CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return CUDA_SUCCESS; }
