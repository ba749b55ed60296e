#include "opencl_cache.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

// A program has one possible file, and replaces what was there. That bounds the folder.
enum { FILES = 4096, LARGEST_BINARY = 16 << 20, IDENTITY_BYTES = 1024, SUFFIX_BYTES = 32 };

static const uint64_t FNV_START = 0xcbf29ce484222325;
static const uint64_t FNV_PRIME = 0x100000001b3;

typedef struct {
  uint64_t key;
  uint64_t size;
  uint64_t checksum;
} Header;

static uint64_t hashed(uint64_t hash, const void* bytes, size_t size) {
  for (size_t i = 0; i < size; i++) {
    hash = (hash ^ ((const unsigned char*)bytes)[i]) * FNV_PRIME;
  }
  return hash;
}

static bool locate(const char* source, size_t size, uint64_t* key, char path[PATH_MAX]) {
  const char* folder = getenv("FARM_GPU_CACHE");
  if (folder == NULL || folder[0] == '\0') {
    return false;
  }
  const cl_uint identity[] = {CL_DEVICE_NAME, CL_DEVICE_VERSION, CL_DRIVER_VERSION};
  *key = hashed(FNV_START, source, size);
  for (size_t i = 0; i < sizeof identity / sizeof *identity; i++) {
    char text[IDENTITY_BYTES];
    size_t length = 0;
    if (cl.clGetDeviceInfo(cl.device, identity[i], sizeof text, text, &length) != CL_SUCCESS) {
      return false;
    }
    *key = hashed(*key, text, length);
  }
  mkdir(folder, S_IRWXU);
  return snprintf(path, PATH_MAX, "%s/%" PRIu64, folder, *key % FILES) < PATH_MAX;
}

static unsigned char* read_binary(const char* path, uint64_t key, size_t* size) {
  FILE* file = fopen(path, "rb");
  if (file == NULL) {
    return NULL;
  }
  Header header = {0};
  bool ours = fread(&header, sizeof header, 1, file) == 1 && header.key == key && header.size <= LARGEST_BINARY;
  *size = (size_t)header.size;
  unsigned char* binary = ours ? malloc(*size) : NULL;
  if (binary != NULL && (fread(binary, *size, 1, file) != 1 || hashed(key, binary, *size) != header.checksum)) {
    free(binary);
    binary = NULL;
  }
  fclose(file);
  return binary;
}

cl_program cache_find(cl_context context, const char* source, size_t size) {
  char path[PATH_MAX];
  uint64_t key = 0;
  size_t length = 0;
  unsigned char* binary = locate(source, size, &key, path) ? read_binary(path, key, &length) : NULL;
  if (binary == NULL) {
    return NULL;
  }
  const unsigned char* binaries[] = {binary};
  cl_int status = CL_SUCCESS;
  cl_program program = cl.clCreateProgramWithBinary(context, 1, &cl.device, &length, binaries, NULL, &status);
  free(binary);
  if (status != CL_SUCCESS) {
    return NULL;
  }
  if (cl.clBuildProgram(program, 1, &cl.device, "", NULL, NULL) != CL_SUCCESS) {
    cl.clReleaseProgram(program);
    return NULL;
  }
  return program;
}

static void write_binary(const char* path, uint64_t key, const unsigned char* binary, size_t size) {
  char draft[PATH_MAX + SUFFIX_BYTES];
  snprintf(draft, sizeof draft, "%s.part-%ld", path, (long)getpid());
  FILE* file = fopen(draft, "wb");
  if (file == NULL) {
    return;
  }
  Header header = {key, size, hashed(key, binary, size)};
  bool written = fwrite(&header, sizeof header, 1, file) == 1 && fwrite(binary, size, 1, file) == 1;
  if (fclose(file) != 0 || !written || rename(draft, path) != 0) {
    remove(draft);
  }
}

void cache_keep(cl_program program, const char* source, size_t size) {
  char path[PATH_MAX];
  uint64_t key = 0;
  size_t length = 0;
  if (!locate(source, size, &key, path) ||
      cl.clGetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof length, &length, NULL) != CL_SUCCESS ||
      length == 0 || length > LARGEST_BINARY) {
    return;
  }
  unsigned char* binary = malloc(length);
  if (binary != NULL &&
      cl.clGetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof binary, &binary, NULL) == CL_SUCCESS) {
    write_binary(path, key, binary, length);
  }
  free(binary);
}
