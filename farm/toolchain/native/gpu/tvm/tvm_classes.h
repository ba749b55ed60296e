// The three C++ classes that TVM wants a GPU runtime to extend, declared down to their layout.
//
// TVM's own headers would bring in zig's libc++, which takes minutes to build and whose exceptions
// TVM's libstdc++ cannot catch. The order of the virtual methods is the contract: it follows
// tvm/runtime/device_api.h, tvm/runtime/timer.h and tvm/ffi/extra/module.h of the pinned version, and
// the tests compare it with those headers.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <tvm/ffi/c_api.h>

#define FROM_LIBRARY __attribute__((visibility("default")))

namespace std {
// Throws from inside libstdc++, which TVM has loaded, so TVM catches it like its own.
[[noreturn]] FROM_LIBRARY void __throw_runtime_error(const char* message);
}  // namespace std

// Allocates without the C++ library. Yields nullptr when memory has run out.
struct OnHeap {
  static void* operator new(size_t size) noexcept { return calloc(1, size); }
  static void operator delete(void* object) { free(object); }
};

namespace tvm::ffi {
class String;
template <typename T, typename = void>
class Optional;
}  // namespace tvm::ffi

namespace tvm::runtime {

enum DeviceAttrKind : int {
  kExist = 0,
  kMaxThreadsPerBlock = 1,
  kWarpSize = 2,
  kMaxSharedMemoryPerBlock = 3,
  kComputeVersion = 4,
  kDeviceName = 5,
  kMultiProcessorCount = 7,
  kDriverVersion = 12,
  kTotalGlobalMemory = 14,
};

// Keeps TVM's name, so that the methods without a body here are those in libtvm_runtime.so.
class FROM_LIBRARY DeviceAPI {
 public:
  virtual ~DeviceAPI() {}
  virtual void SetDevice(DLDevice) = 0;
  virtual void GetAttr(DLDevice, DeviceAttrKind, TVMFFIAny* result) = 0;
  virtual size_t GetDataSize(const DLTensor&, ffi::Optional<ffi::String> scope);
  virtual void GetTargetProperty(DLDevice, const void* /*name*/, TVMFFIAny* /*result*/) {}
  virtual void* AllocDataSpace(DLDevice, size_t size, size_t alignment, DLDataType) = 0;
  virtual void* AllocDataSpace(DLDevice, int rank, const int64_t* shape, DLDataType,
                               ffi::Optional<ffi::String> scope);
  virtual void FreeDataSpace(DLDevice, void* buffer) = 0;
  virtual void CopyDataFromTo(DLTensor* from, DLTensor* to, void* stream);
  virtual void* CreateStream(DLDevice);
  virtual void FreeStream(DLDevice, void* stream);
  virtual void StreamSync(DLDevice, void* stream) = 0;
  virtual void SetStream(DLDevice, void* stream);
  virtual void* GetCurrentStream(DLDevice);
  virtual void SyncStreamFromTo(DLDevice, void* from, void* to);
  virtual void* AllocWorkspace(DLDevice, size_t size, DLDataType) = 0;
  virtual void FreeWorkspace(DLDevice, void* buffer) = 0;
  virtual bool SupportsDevicePointerArithmeticsOnHost() { return false; }
  virtual void CopyDataFromTo(const void* from, size_t from_offset, void* to, size_t to_offset, size_t size,
                              DLDevice from_device, DLDevice to_device, DLDataType, void* stream) = 0;
};

}  // namespace tvm::runtime

// One of TVM's owning types, as a result. Those are returned through a hidden pointer, never in
// registers; having a move constructor of its own makes this type travel the same way.
template <typename Content>
struct Owned {
  explicit Owned(Content content = {}) : content(content) {}
  Owned(Owned&& other) : content(other.content) { other.content = {}; }
  Content content;
};

using OwnedObject = Owned<TVMFFIObjectHandle>;
using OwnedText = Owned<TVMFFIAny>;

// In both classes below, the header follows the pointer to the virtual table. TVM holds the header's
// address, which a static_cast converts.
struct ObjectHeader : TVMFFIObject {
  ObjectHeader(int32_t type, void (*destroy)(void* header, int flags)) : TVMFFIObject{} {
    constexpr uint64_t ONE_STRONG = 1;
    constexpr uint64_t ONE_WEAK = uint64_t{1} << 32;
    combined_ref_count = ONE_STRONG | ONE_WEAK;
    type_index = type;
    deleter = destroy;
  }
};

class TimerNode : public ObjectHeader {
 public:
  using ObjectHeader::ObjectHeader;
  virtual void Start() = 0;
  virtual void Stop() = 0;
  virtual int64_t SyncAndGetElapsedNanos() = 0;
  virtual ~TimerNode() {}
};

class ModuleObj : public ObjectHeader {
 public:
  static constexpr int kRunnable = 0b010;

  using ObjectHeader::ObjectHeader;
  virtual const char* kind() const = 0;
  virtual int GetPropertyMask() const = 0;
  virtual OwnedObject GetFunction(const TVMFFIAny& name) = 0;
  virtual bool ImplementsFunction(const TVMFFIAny& name) = 0;
  virtual OwnedText GetFunctionDoc(const TVMFFIAny& name) = 0;
  virtual OwnedText GetFunctionMetadata(const TVMFFIAny& name) = 0;
  virtual void WriteToFile(const TVMFFIAny& file, const TVMFFIAny& format) const = 0;
  virtual OwnedObject GetWriteFormats() const = 0;
  virtual OwnedText SaveToBytes() const = 0;
  virtual OwnedText InspectSource(const TVMFFIAny& format) const = 0;
  virtual void ImportModule(const TVMFFIObjectHandle& other) = 0;
  virtual void ClearImports() = 0;

  TVMFFIObjectHandle imports_ = nullptr;              // An ffi.Array.
  TVMFFIObjectHandle import_lookup_cache_ = nullptr;  // An ffi.Map.
};
