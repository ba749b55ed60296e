/* A large weight is its file, mapped into memory, so that loading needs no room for a second copy. */
#ifndef FARM_MAPPED_TENSOR_H
#define FARM_MAPPED_TENSOR_H

#include <dlpack/dlpack.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
  DLManagedTensor managed;
  size_t size;
  int64_t shape[];
} MappedTensor;

static void unmap_tensor(DLManagedTensor* managed) {
  munmap(managed->dl_tensor.data, ((MappedTensor*)managed)->size);
  free(managed);
}

/* The mapping is private, so no write reaches the file. Returns NULL, with errno, on a failure. */
static DLManagedTensor* map_tensor(const char* path, DLDataType type, const int64_t* shape, int rank) {
  size_t size = type.bits / CHAR_BIT;
  for (int axis = 0; axis < rank; axis++) size *= (size_t)shape[axis];
  int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return NULL;
  struct stat status;
  char* data = MAP_FAILED;
  errno = ENODATA;
  if (fstat(file, &status) == 0 && (size_t)status.st_size == size) {
    data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
  }
  close(file);
  if (data == MAP_FAILED) return NULL;
  MappedTensor* tensor = malloc(sizeof *tensor + (size_t)rank * sizeof *shape);
  if (tensor == NULL) {
    munmap(data, size);
    return NULL;
  }
  /* Reading each page now spares the first call the disk. MAP_POPULATE would copy a writable mapping. */
  for (size_t at = 0, page = (size_t)getpagesize(); at < size; at += page) (void)((volatile char*)data)[at];
  for (int axis = 0; axis < rank; axis++) tensor->shape[axis] = shape[axis];
  DLTensor described = {data, {kDLCPU, 0}, rank, type, tensor->shape, NULL, 0};
  tensor->managed = (DLManagedTensor){.dl_tensor = described, .deleter = unmap_tensor};
  tensor->size = size;
  return &tensor->managed;
}

#endif
