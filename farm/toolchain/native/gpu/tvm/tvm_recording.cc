// The recording of a call, as three global functions. Their names end in the device's kind.
//
//   farm.begin_recording.cuda()   then call the model once
//   farm.end_recording.cuda()     does that call's work, and returns whether it can be replayed
//   farm.replay.cuda()            does it again, on the same inputs' and outputs' memory
#include "tvm_calls.h"

namespace {

int begin(void*, const TVMFFIAny*, int32_t, TVMFFIAny*) {
  return gpu_begin_recording() ? CALL_SUCCEEDED : report_last_error();
}

int end(void*, const TVMFFIAny*, int32_t, TVMFFIAny* result) {
  bool has_graph = false;
  if (!gpu_end_recording(&has_graph)) {
    return report_last_error();
  }
  *result = integer_value(has_graph);
  return CALL_SUCCEEDED;
}

int replay(void*, const TVMFFIAny*, int32_t, TVMFFIAny*) {
  return gpu_replay() ? CALL_SUCCEEDED : report_last_error();
}

__attribute__((constructor)) void register_recording() {
  register_for_device("farm.begin_recording.", begin);
  register_for_device("farm.end_recording.", end);
  register_for_device("farm.replay.", replay);
}

}  // namespace
