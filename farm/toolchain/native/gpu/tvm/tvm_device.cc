// Shows the chosen GPU to TVM as device 0.
#include "tvm_calls.h"

namespace {

using namespace tvm::runtime;

const Facts& facts_of(DLDevice device) {
  if (device.device_id != 0) {
    fail("there is no %s device %d; the inventory's GPU is device 0, whatever its index", DEVICE_KIND,
         device.device_id);
    throw_last_error();
  }
  const Facts* facts = gpu_facts();
  require(facts != nullptr);
  return *facts;
}

TVMFFIAny attribute(const Facts& facts, DeviceAttrKind kind) {
  switch (kind) {
    case kMaxThreadsPerBlock:
      return integer_value(facts.max_threads_per_block);
    case kWarpSize:
      return integer_value(facts.warp_size);
    case kMaxSharedMemoryPerBlock:
      return integer_value(facts.max_shared_memory_bytes);
    case kComputeVersion:
      return text_value(facts.compute_capability);
    case kDeviceName:
      return text_value(facts.name);
    case kMultiProcessorCount:
      return integer_value(facts.compute_units);
    case kDriverVersion:
      return text_value(facts.driver);
    case kTotalGlobalMemory:
      return integer_value(facts.memory_bytes);
    default:
      return {};
  }
}

Place place(const void* data, size_t offset, DLDevice device) {
  return {const_cast<void*>(data), offset, device.device_type != kDLCPU};
}

class GpuDevice final : public DeviceAPI, public OnHeap {
 public:
  void SetDevice(DLDevice device) override { facts_of(device); }

  void GetAttr(DLDevice device, DeviceAttrKind kind, TVMFFIAny* result) override {
    if (kind == kExist) {
      *result = integer_value(device.device_id == 0 && gpu_facts() != nullptr);
    } else {
      *result = attribute(facts_of(device), kind);
    }
  }

  // Both drivers align buffers for any type.
  void* AllocDataSpace(DLDevice device, size_t size, size_t /*alignment*/, DLDataType) override {
    facts_of(device);
    void* buffer = gpu_allocate(size);
    require(buffer != nullptr);
    return buffer;
  }

  void FreeDataSpace(DLDevice, void* buffer) override { gpu_free(buffer); }

  void* AllocWorkspace(DLDevice device, size_t size, DLDataType) override {
    facts_of(device);
    void* buffer = gpu_borrow(size);
    require(buffer != nullptr);
    return buffer;
  }

  void FreeWorkspace(DLDevice, void* buffer) override { gpu_give_back(buffer); }

  void CopyDataFromTo(const void* from, size_t from_offset, void* to, size_t to_offset, size_t size,
                      DLDevice from_device, DLDevice to_device, DLDataType, void* /*stream*/) override {
    require(gpu_copy(place(to, to_offset, to_device), place(from, from_offset, from_device), size));
  }

  void StreamSync(DLDevice, void* /*stream*/) override { require(gpu_wait()); }
};

// TVM asks once, and keeps the answer for good.
int make_device(void*, const TVMFFIAny*, int32_t, TVMFFIAny* result) {
  DeviceAPI* device = new GpuDevice;
  if (device == nullptr) {
    return report_no_host_memory();
  }
  result->type_index = kTVMFFIOpaquePtr;
  result->v_ptr = device;
  return CALL_SUCCEEDED;
}

int peak_memory(void*, const TVMFFIAny*, int32_t, TVMFFIAny* result) {
  *result = integer_value(gpu_peak_memory());
  return CALL_SUCCEEDED;
}

__attribute__((constructor)) void register_device() {
  register_for_device("device_api.", make_device);
  register_for_device("farm.peak_memory.", peak_memory);
}

}  // namespace
