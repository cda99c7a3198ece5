// Registers the device as torch's `cuda`, and gives Python its controls.
#include <ATen/detail/CUDAHooksInterface.h>
#include <torch/library.h>

#include "collectives.h"
#include "operations.h"

using namespace emulated;

namespace at {

// torch looks for a class of this name.
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  static int chosen(DeviceIndex index) { return index < 0 ? this_device : index; }

  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return emulated::device_count; }
  DeviceIndex deviceCount() const override { return emulated::device_count; }
  DeviceIndex current_device() const override { return this_device; }
  DeviceIndex getCurrentDevice() const override { return this_device; }
  Device getDeviceFromPtr(void *) const override { return Device(kCUDA, this_device); }
  bool isPinnedPtr(const void *data) const override { return PinnedMemory::holds(data); }
  Allocator *getPinnedMemoryAllocator() const override { return &pinned_memory; }
  Allocator *getCUDADeviceAllocator() const override { return &device_memory; }
  Generator getNewGenerator(DeviceIndex index) const override {
    return make_generator<DeviceGenerator>(chosen(index));
  }
  const Generator &getDefaultGenerator(DeviceIndex index) const override {
    return default_generator(chosen(index));
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks)

}  // namespace at

namespace {

struct Quiet : c10::WarningHandler {
  void process(const c10::Warning &) override {}
};

torch::Library &library_for(const char *space) {
  return *new torch::Library(torch::Library::IMPL, space, c10::DispatchKey::CUDA, __FILE__, __LINE__);
}

// Each operation that has a CPU kernel gets one for the device. torch builds the others from those.
void register_operations() {
  torch::Library &aten = library_for("aten"), &collectives = library_for("c10d");
  aten.impl("empty.memory_format", TORCH_FN(emulated::empty));
  aten.impl("empty_strided", TORCH_FN(emulated::empty_strided));
  aten.impl("record_stream", TORCH_FN(emulated::record_stream));
  auto &dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName &operation : dispatcher.getAllOpNames()) {
    const std::string name = c10::toString(operation);
    auto handle = dispatcher.findOp(operation);
    if (!handle->hasSchema() || is_among(name, {"aten::empty.memory_format", "aten::empty_strided"}))
      continue;
    if (name != "aten::copy_" && !handle->hasKernelForDispatchKey(c10::DispatchKey::CPU)) continue;
    if (name.starts_with("aten::"))
      aten.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_operation>());
    if (name.starts_with("c10d::"))
      collectives.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_collective>());
  }
}

}  // namespace

extern "C" {

// Must come before `import torch`.
void start(int devices) {
  emulated::device_count = devices;
  // A CPU-only torch has CUDA entries for the collectives, and warns when they are replaced.
  Quiet quiet;
  c10::WarningUtils::WarningHandlerGuard quietly(&quiet);
  c10::impl::registerDeviceGuard(c10::kCUDA, new Streams);
  c10::SetAllocator(c10::kCUDA, &device_memory);
  register_operations();
}

void set_listener(Listener function) { listener = function; }
void report_launches(bool on) { reports_launches = on; }
void compute_up_to(int64_t elements) { largest_computed = elements; }
int64_t memory_used(int device) { return bytes_used[device]; }
int64_t memory_at_peak(int device) { return bytes_at_peak[device]; }
void reset_peak(int device) { bytes_at_peak[device] = bytes_used[device]; }

void set_default_generator(c10::GeneratorImpl *generator, int device) {
  default_generator(device) = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

void resize_storage(c10::StorageImpl *storage, int64_t size) {
  c10::DataPtr data = allocate_block(size, storage->device().index());
  if (size && storage->nbytes())
    memcpy(data.get(), storage->data(), std::min<size_t>(size, storage->nbytes()));
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(size);
}

// For kernels that do not go through the dispatcher. They run on the current device's stream.
void note_access(c10::TensorImpl *tensor, bool writes, const char *operation) {
  at::Tensor held(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(tensor));
  access(held, current_stream(this_device), writes, operation);
}
}
