// Shows a library's GPU code to TVM as a module whose functions launch its kernels.
#include <string.h>

#include "tvm_calls.h"

namespace {

class GpuModule final : public ModuleObj, public OnHeap {
 public:
  explicit GpuModule(Module* module) : ModuleObj(kTVMFFIModule, destroy), module_(module) {}

  const char* kind() const override { return DEVICE_KIND; }
  int GetPropertyMask() const override { return kRunnable; }
  bool ImplementsFunction(const TVMFFIAny& name) override { return find(name) != nullptr; }

  OwnedObject GetFunction(const TVMFFIAny& name) override {
    Kernel* kernel = find(name);
    if (kernel == nullptr) {
      return OwnedObject();
    }
    Launcher* launcher = new Launcher{{}, this, kernel};
    TVMFFIObjectHandle function = nullptr;
    if (launcher == nullptr || TVMFFIFunctionCreate(launcher, launch, drop, &function) != CALL_SUCCEEDED) {
      delete launcher;
      fail("TVM cannot make a function for kernel %s", kernel->name);
      throw_last_error();
    }
    TVMFFIObjectIncRef(header());
    return OwnedObject(function);
  }

  OwnedText GetFunctionDoc(const TVMFFIAny&) override { return OwnedText(); }
  OwnedText GetFunctionMetadata(const TVMFFIAny&) override { return OwnedText(); }

  OwnedText InspectSource(const TVMFFIAny&) const override {
    bool is_source = strcmp(module_->format, "cl") == 0;
    return OwnedText(text_value(is_source ? module_->code : ""));
  }

  OwnedObject GetWriteFormats() const override {
    TVMFFIObjectHandle none = make_empty("ffi.Array");
    require(none != nullptr);
    return OwnedObject(none);
  }

  void WriteToFile(const TVMFFIAny&, const TVMFFIAny&) const override { refuse("be written to a file"); }
  OwnedText SaveToBytes() const override { refuse("be saved"); }
  void ImportModule(const TVMFFIObjectHandle&) override { refuse("import another"); }
  void ClearImports() override {}

  TVMFFIObject* header() { return this; }

 private:
  // Holds a reference to its module.
  struct Launcher : OnHeap {
    GpuModule* owner;
    Kernel* kernel;
  };

  static int launch(void* self, const TVMFFIAny* values, int32_t count, TVMFFIAny* /*result*/) {
    Launcher* launcher = static_cast<Launcher*>(self);
    if (!gpu_launch(launcher->owner->module_, launcher->kernel, values, static_cast<size_t>(count))) {
      return report_last_error();
    }
    return CALL_SUCCEEDED;
  }

  static void drop(void* self) {
    Launcher* launcher = static_cast<Launcher*>(self);
    TVMFFIObjectDecRef(launcher->owner->header());
    delete launcher;
  }

  // TVM ends an object in two steps: its contents with the last strong reference, then its memory.
  static void destroy(void* header, int flags) {
    GpuModule* self = static_cast<GpuModule*>(static_cast<TVMFFIObject*>(header));
    if (flags & kTVMFFIObjectDeleterFlagBitMaskStrong) {
      gpu_unload(self->module_);
      module_free(self->module_);
      TVMFFIObjectDecRef(self->imports_);
      TVMFFIObjectDecRef(self->import_lookup_cache_);
    }
    if (flags & kTVMFFIObjectDeleterFlagBitMaskWeak) {
      delete self;
    }
  }

  [[noreturn]] static void refuse(const char* action) {
    fail("a loaded %s module cannot %s", DEVICE_KIND, action);
    throw_last_error();
  }

  Kernel* find(const TVMFFIAny& name) const {
    TVMFFIByteArray text = {};
    return view_bytes(name, &text) ? module_find(module_, text.data, text.size) : nullptr;
  }

  Module* module_;
};

int load_module(void*, const TVMFFIAny* values, int32_t count, TVMFFIAny* result) {
  TVMFFIByteArray bytes = {};
  if (count != 1 || !view_bytes(values[0], &bytes)) {
    fail("a %s module is loaded from one argument, its bytes", DEVICE_KIND);
    return report_last_error();
  }
  Module* parsed = module_parse(bytes.data, bytes.size);
  if (parsed == nullptr) {
    return report_last_error();
  }
  GpuModule* module = new GpuModule(parsed);
  if (module == nullptr) {
    module_free(parsed);
    return report_no_host_memory();
  }
  module->imports_ = make_empty("ffi.Array");
  module->import_lookup_cache_ = make_empty("ffi.Map");
  if (module->imports_ == nullptr || module->import_lookup_cache_ == nullptr) {
    TVMFFIObjectDecRef(module->header());
    return report_last_error();
  }
  *result = object_value(module->header());
  return CALL_SUCCEEDED;
}

__attribute__((constructor)) void register_loader() {
  register_for_device("ffi.Module.load_from_bytes.", load_module);
}

}  // namespace
