// Times by the host's clock, from an idle GPU to an idle GPU. A sum of the kernels' own durations would
// leave out the gaps between them, which the user of a model waits for too.
#include <string.h>
#include <time.h>

#include "tvm_calls.h"

namespace {

constexpr int64_t NANOSECONDS_PER_SECOND = 1'000'000'000;
constexpr char TYPE_KEY[] = "runtime.TimerNode";

int64_t now_with_gpu_idle() {
  require(gpu_wait());
  timespec now = {};
  require(clock_gettime(CLOCK_MONOTONIC, &now) == 0 || fail("the host's clock cannot be read"));
  return now.tv_sec * NANOSECONDS_PER_SECOND + now.tv_nsec;
}

class GpuTimer final : public TimerNode, public OnHeap {
 public:
  explicit GpuTimer(int32_t type) : TimerNode(type, destroy) {}

  void Start() override { started_ = now_with_gpu_idle(); }
  void Stop() override { stopped_ = now_with_gpu_idle(); }
  int64_t SyncAndGetElapsedNanos() override { return stopped_ - started_; }

 private:
  static void destroy(void* header, int flags) {
    if (flags & kTVMFFIObjectDeleterFlagBitMaskWeak) {
      delete static_cast<GpuTimer*>(static_cast<TVMFFIObject*>(header));
    }
  }

  int64_t started_ = 0;
  int64_t stopped_ = 0;
};

int make_timer(void*, const TVMFFIAny*, int32_t, TVMFFIAny* result) {
  TVMFFIByteArray key = {TYPE_KEY, strlen(TYPE_KEY)};
  int32_t type = 0;
  if (TVMFFITypeKeyToIndex(&key, &type) != CALL_SUCCEEDED) {
    return CALL_FAILED;
  }
  GpuTimer* timer = new GpuTimer(type);
  if (timer == nullptr) {
    return report_no_host_memory();
  }
  *result = object_value(timer);
  return CALL_SUCCEEDED;
}

__attribute__((constructor)) void register_timer() { register_for_device("runtime.timer.", make_timer); }

}  // namespace
