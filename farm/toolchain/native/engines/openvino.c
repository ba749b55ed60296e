/* OpenVINO on a CPU. Its libraries send no telemetry: only its Python tools do. */
#include <stdint.h>

#include "engine.h"

typedef int Status; /* 0 where all went well. */
typedef struct {
  int64_t rank;
  int64_t* sizes;
} Shape;

#define FUNCTIONS(X)                                                                          \
  X(const char*, ov_get_last_err_msg, (void))                                                 \
  X(Status, ov_core_create, (void**))                                                         \
  X(Status, ov_core_compile_model_from_file_props,                                            \
    (void*, const char*, const char*, size_t, const Setting*, void**))                        \
  X(Status, ov_compiled_model_create_infer_request, (void*, void**))                          \
  X(Status, ov_tensor_create_from_host_ptr, (int, Shape, void*, void**))                      \
  X(void, ov_tensor_free, (void*))                                                            \
  X(Status, ov_tensor_get_shape, (void*, Shape*))                                             \
  X(Status, ov_shape_free, (Shape*))                                                          \
  X(Status, ov_infer_request_get_output_tensor_by_index, (void*, size_t, void**))             \
  X(Status, ov_infer_request_set_input_tensor_by_index, (void*, size_t, void*))               \
  X(Status, ov_infer_request_set_output_tensor_by_index, (void*, size_t, void*))              \
  X(Status, ov_infer_request_infer, (void*))

static const struct {
  uint8_t code, bits;
  int number;
} kTypes[] = {
    {kDLBool, 8, 1}, {kDLFloat, 16, 3}, {kDLFloat, 32, 4}, {kDLFloat, 64, 5}, {kDLInt, 8, 7},    {kDLInt, 16, 8},
    {kDLInt, 32, 9}, {kDLInt, 64, 10},  {kDLUInt, 8, 16},  {kDLUInt, 16, 17}, {kDLUInt, 32, 18}, {kDLUInt, 64, 19},
};

static struct {
  FUNCTIONS(DECLARE)
} api;
static void* request;
static const DLTensor* outputs;
static int output_count;

static bool ok(Status status) {
  const char* message = status == 0 ? NULL : api.ov_get_last_err_msg();
  return status == 0 || (message != NULL ? fail("%s", message) : fail("it gave the status %d", status));
}

bool engine_open(const Model* model) {
  if (!open_library(model, "libopenvino_c.so*")) return false;
  FUNCTIONS(LOOK_UP)
  Setting properties[MOST_SETTINGS + 1] = {{"INFERENCE_NUM_THREADS", model->threads}};
  for (int i = 0; i < model->setting_count; i++) properties[i + 1] = model->settings[i];
  void *core, *compiled;
  return ok(api.ov_core_create(&core)) &&
         ok(api.ov_core_compile_model_from_file_props(core, model->path, "CPU", (size_t)model->setting_count + 1,
                                                      properties, &compiled)) &&
         ok(api.ov_compiled_model_create_infer_request(compiled, &request));
}

static bool wrap(const DLTensor* tensor, void** value) {
  for (size_t i = 0; i < sizeof kTypes / sizeof *kTypes; i++) {
    if (kTypes[i].code == tensor->dtype.code && kTypes[i].bits == tensor->dtype.bits) {
      Shape shape = {tensor->ndim, tensor->shape};
      return ok(api.ov_tensor_create_from_host_ptr(kTypes[i].number, shape, tensor->data, value));
    }
  }
  return fail("it has no type for one of the tensors");
}

bool engine_bind(const Model* model, const DLTensor* tensors, int count) {
  outputs = tensors + model->inputs;
  output_count = count - model->inputs;
  for (int i = 0; i < count; i++) {
    void* value = NULL;
    if (!wrap(&tensors[i], &value) ||
        !ok(i < model->inputs
                ? api.ov_infer_request_set_input_tensor_by_index(request, (size_t)i, value)
                : api.ov_infer_request_set_output_tensor_by_index(request, (size_t)(i - model->inputs), value))) {
      return false;
    }
    api.ov_tensor_free(value);
  }
  return true;
}

/* It fills the start of a tensor that is too large for an output, without a word. */
static bool kept_its_shape(int output) {
  void* value;
  Shape shape;
  if (!ok(api.ov_infer_request_get_output_tensor_by_index(request, (size_t)output, &value))) return false;
  bool found = ok(api.ov_tensor_get_shape(value, &shape));
  api.ov_tensor_free(value);
  if (!found) return false;
  bool same = has_shape(&outputs[output], output, (int)shape.rank, shape.sizes);
  api.ov_shape_free(&shape);
  return same;
}

bool engine_run(void) {
  if (!ok(api.ov_infer_request_infer(request))) return false;
  for (int output = 0; output < output_count; output++) {
    if (!kept_its_shape(output)) return false;
  }
  return true;
}

const char* engine_version(void) { return ""; }
