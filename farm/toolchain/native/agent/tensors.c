/* What the check of a kernel's arguments needs on the device. Its tensors are compact. */
#include <stdlib.h>
#include <string.h>

#include "agent.h"

enum { BITS_PER_BYTE = 8, FOLD = 32 };
static const uint64_t kOddMultiplier = 0x9e3779b97f4a7c15u;

size_t tensor_size(const DLTensor* tensor) {
  size_t size = (tensor->dtype.bits * tensor->dtype.lanes + BITS_PER_BYTE - 1) / BITS_PER_BYTE;
  for (int axis = 0; axis < tensor->ndim; axis++) size *= (size_t)tensor->shape[axis];
  return size;
}

/* Each step can be undone, so that a change to a single word always shows. */
uint64_t checksum_of(const char* bytes, size_t size) {
  uint64_t sum = 0;
  for (size_t at = 0; at < size; at += sizeof sum) {
    uint64_t word = 0;
    if (size - at >= sizeof word) {
      memcpy(&word, bytes + at, sizeof word);
    } else {
      memcpy(&word, bytes + at, size - at);
    }
    sum = (sum ^ word) * kOddMultiplier;
    sum ^= sum >> FOLD;
  }
  return sum;
}

static void free_view(DLManagedTensor* view) { free(view); }

DLManagedTensor* view_without_offset(const DLTensor* tensor) {
  size_t shape_size = (size_t)tensor->ndim * sizeof *tensor->shape;
  DLManagedTensor* view = malloc(sizeof *view + shape_size);
  if (view == NULL) return NULL;
  *view = (DLManagedTensor){.dl_tensor = *tensor, .deleter = free_view};
  view->dl_tensor.data = (char*)tensor->data + tensor->byte_offset;
  view->dl_tensor.byte_offset = 0;
  view->dl_tensor.strides = NULL;
  view->dl_tensor.shape = (int64_t*)(view + 1);
  for (int axis = 0; axis < tensor->ndim; axis++) view->dl_tensor.shape[axis] = tensor->shape[axis];
  return view;
}
