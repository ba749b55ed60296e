/* LiteRT on a CPU, with XNNPACK. Its C API still changes, so these declarations are for the pinned version. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "engine.h"

enum { MOST_AXES = 8, ON_CPU = 1 };

typedef int Status; /* 0 where all went well. */
typedef struct {
  unsigned rank : 7, has_strides : 1;
  int32_t sizes[MOST_AXES];
  uint32_t strides[MOST_AXES];
} Layout;
typedef struct {
  int32_t element;
  Layout layout;
} TensorType;

#define FUNCTIONS(X)                                                                                \
  X(Status, LiteRtCreateEnvironment, (int, const void*, void**))                                    \
  X(Status, LiteRtCreateModelFromFile, (void*, const char*, void**))                                \
  X(Status, LiteRtCreateOptions, (void**))                                                          \
  X(Status, LiteRtSetOptionsHardwareAccelerators, (void*, int))                                     \
  X(Status, LiteRtCreateOpaqueOptions, (const char*, void*, void (*)(void*), void**))               \
  X(Status, LiteRtAddOpaqueOptions, (void*, void*))                                                 \
  X(Status, LiteRtCreateCompiledModel, (void*, void*, void*, void**))                               \
  X(Status, LiteRtGetModelSignature, (void*, size_t, void**))                                       \
  X(Status, LiteRtGetSignatureSubgraph, (void*, void**))                                            \
  X(Status, LiteRtGetSignatureInputTensorByIndex, (void*, size_t, void**))                          \
  X(Status, LiteRtGetSignatureOutputTensorByIndex, (void*, size_t, void**))                         \
  X(Status, LiteRtGetSubgraphInput, (void*, size_t, void**))                                        \
  X(Status, LiteRtGetSubgraphOutput, (void*, size_t, void**))                                       \
  X(Status, LiteRtGetRankedTensorType, (void*, TensorType*))                                        \
  X(Status, LiteRtCreateTensorBufferFromHostMemory, (const TensorType*, void*, size_t, void*, void**)) \
  X(Status, LiteRtGetCompiledModelOutputTensorLayouts, (void*, size_t, size_t, Layout*, bool))      \
  X(Status, LiteRtRunCompiledModel, (void*, size_t, size_t, void**, size_t, void**))
/* Options under any other name are ignored without a word. */
#define CPU_OPTIONS "cpu_options"
#define OK(name, ...) ok(#name, api.name(__VA_ARGS__))

typedef Status (*TensorAt)(void* owner, size_t index, void** tensor);

static struct {
  FUNCTIONS(DECLARE)
} api;
static void *compiled, *signature, *graph;
static void** buffers;
static const DLTensor** wrapped; /* What each of `buffers` holds. */
static const DLTensor* outputs;
static size_t input_count, output_count;

static bool ok(const char* name, Status status) {
  return status == 0 || fail("%s gave the status %d", name, status);
}

/* As TOML. NULL without memory. */
static char* cpu_options(const Model* model) {
  char* text = NULL;
  size_t size;
  FILE* stream = open_memstream(&text, &size);
  if (stream == NULL) return NULL;
  fprintf(stream, "num_threads = %s\n", model->threads);
  for (const Setting* each = model->settings; each < model->settings + model->setting_count; each++) {
    fprintf(stream, "%s = %s\n", each->key, each->value);
  }
  return fclose(stream) == 0 ? text : NULL;
}

bool engine_open(const Model* model) {
  if (!open_library(model, "libLiteRt.so")) return false;
  FUNCTIONS(LOOK_UP)
  void *environment, *loaded, *options, *for_cpu;
  return OK(LiteRtCreateEnvironment, 0, NULL, &environment) &&
         OK(LiteRtCreateModelFromFile, environment, model->path, &loaded) &&
         OK(LiteRtCreateOptions, &options) && OK(LiteRtSetOptionsHardwareAccelerators, options, ON_CPU) &&
         OK(LiteRtCreateOpaqueOptions, CPU_OPTIONS, cpu_options(model), free, &for_cpu) &&
         OK(LiteRtAddOpaqueOptions, options, for_cpu) &&
         OK(LiteRtCreateCompiledModel, environment, loaded, options, &compiled) &&
         OK(LiteRtGetModelSignature, loaded, 0, &signature) && OK(LiteRtGetSignatureSubgraph, signature, &graph);
}

static bool wrap(void* declared, const DLTensor* tensor, void** buffer) {
  TensorType type;
  if (!OK(LiteRtGetRankedTensorType, declared, &type)) return false;
  if (tensor->ndim > MOST_AXES) return fail("a tensor has more than %d axes", MOST_AXES);
  type.layout.rank = (unsigned)tensor->ndim;
  for (int axis = 0; axis < tensor->ndim; axis++) type.layout.sizes[axis] = (int32_t)tensor->shape[axis];
  return OK(LiteRtCreateTensorBufferFromHostMemory, &type, tensor->data, size_of(tensor), NULL, buffer);
}

/* The farm's tensors are in the graph's order, and a call takes them in the signature's. */
static bool wrap_all(TensorAt in_signature, TensorAt in_graph, const DLTensor* tensors, size_t count, size_t first) {
  for (size_t place = 0; place < count; place++) {
    void *wanted, *found;
    if (!ok("its signature", in_signature(signature, place, &wanted))) return false;
    size_t index = 0;
    while (index < count && (in_graph(graph, index, &found) != 0 || found != wanted)) index++;
    if (index == count) return fail("its first signature is not that of its main graph");
    if (!wrap(wanted, &tensors[index], &buffers[first + place])) return false;
    wrapped[first + place] = &tensors[index];
  }
  return true;
}

bool engine_bind(const Model* model, const DLTensor* tensors, int count) {
  input_count = (size_t)model->inputs;
  output_count = (size_t)count - input_count;
  if ((buffers = realloc(buffers, (size_t)count * sizeof *buffers)) == NULL) return fail_for_memory();
  if ((wrapped = realloc(wrapped, (size_t)count * sizeof *wrapped)) == NULL) return fail_for_memory();
  outputs = tensors + input_count;
  return wrap_all(api.LiteRtGetSignatureInputTensorByIndex, api.LiteRtGetSubgraphInput, tensors, input_count, 0) &&
         wrap_all(api.LiteRtGetSignatureOutputTensorByIndex, api.LiteRtGetSubgraphOutput, outputs, output_count,
                  input_count);
}

/* It fills the start of a tensor that is too large for an output, without a word. */
static bool kept_their_shapes(void) {
  Layout layouts[output_count];
  if (!OK(LiteRtGetCompiledModelOutputTensorLayouts, compiled, 0, output_count, layouts, false)) return false;
  for (size_t place = 0; place < output_count; place++) {
    int64_t sizes[MOST_AXES];
    for (int axis = 0; axis < layouts[place].rank && axis < MOST_AXES; axis++) sizes[axis] = layouts[place].sizes[axis];
    const DLTensor* output = wrapped[input_count + place];
    if (!has_shape(output, (int)(output - outputs), layouts[place].rank, sizes)) return false;
  }
  return true;
}

bool engine_run(void) {
  return OK(LiteRtRunCompiledModel, compiled, 0, input_count, buffers, output_count, buffers + input_count) &&
         kept_their_shapes();
}

const char* engine_version(void) { return ""; }
