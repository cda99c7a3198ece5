// Every ATen operation on the device: CUDA's rules are checked, and torch's CPU kernel does the work.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>

#include "random.h"
#include "streams.h"
#include "twins.h"

namespace emulated {

inline bool is_among(const std::string &name, std::initializer_list<const char *> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

// On a GPU the host waits for these, since it needs a value or the size of a result.
inline bool always_waits(const std::string &name) {
  return is_among(name, {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique2",
                         "_unique", "unique_dim", "unique_consecutive", "repeat_interleave", "_linalg_svd"});
}

class Operation {
 public:
  Operation(const c10::OperatorHandle &handle, torch::jit::Stack &stack)
      : handle_(handle),
        stack_(stack),
        parameters_(handle.schema().arguments()),
        first_(stack.size() - parameters_.size()) {
    const std::string &full_name = handle.schema().name();
    name_ = full_name.substr(full_name.find("::") + 2);
    is_copy_ = name_ == "copy_";
    is_view_ = is_among(name_, {"resize_", "set_", "is_set_to"});
    for (auto &result : handle.schema().returns())
      is_view_ |= result.alias_info() && !result.alias_info()->isWrite();
    if (always_waits(name_)) why_host_waits_ = name_;
  }

  void run() {
    for (size_t i = 0; i < parameters_.size(); i++) inspect(i);
    if (twins_.device < 0) twins_.device = this_device;
    if (host_end_ && host_end_->numel()) inspect_transfer();
    if (!is_view_)
      for (auto &[tensor, writes] : used_) access(tensor, current_stream(tensor.get_device()), writes, name_);
    if (twins_.shapes_only && is_copy_) stack_.resize(first_ + 1);
    else compute();
    if (reports_launches && !is_view_ && (used_.empty() || used_[0].first.numel())) report("launch", name_);
    if (!why_host_waits_.empty()) host_waits(clock_of(current_stream(twins_.device)), why_host_waits_);
  }

 private:
  const c10::OperatorHandle &handle_;
  torch::jit::Stack &stack_;
  const std::vector<c10::Argument> &parameters_;
  const size_t first_;
  std::string name_, why_host_waits_;
  bool is_copy_, is_view_;
  Twins twins_;
  // The device tensors, and whether each is written.
  std::vector<std::pair<at::Tensor, bool>> used_;
  // The CPU tensor of a copy to or from the device.
  std::optional<at::Tensor> host_end_;

  c10::IValue &argument(size_t i) { return stack_[first_ + i]; }

  void inspect(size_t i) {
    const c10::AliasInfo *alias = parameters_[i].alias_info();
    const bool writes = alias && alias->isWrite(),
               is_index = i == 1 && is_among(name_, {"index", "_index_put_impl_"});
    if (argument(i).isDevice() && argument(i).toDevice().is_cuda())
      twins_.device = index_of(argument(i).toDevice());
    map_tensors(argument(i), [&](const at::Tensor &tensor) {
      if (is_index && tensor.scalar_type() == at::kBool) why_host_waits_ = name_ + " by a mask";
      if (tensor.is_cuda()) {
        TORCH_CHECK(is_copy_ || twins_.device < 0 || twins_.device == tensor.get_device(), name_,
                    ": Expected all tensors to be on the same device, but found cuda:", twins_.device,
                    " and ", tensor.device());
        TORCH_CHECK(!is_index || argument(0).toTensor().is_cuda(), name_, ": indices should be on the cpu");
        twins_.device = tensor.get_device();
        twins_.shapes_only |= largest_computed && tensor.numel() > largest_computed && !is_view_;
        used_.emplace_back(tensor, writes);
      } else if (is_copy_) {
        host_end_ = tensor;
      } else if (is_index) {
        why_host_waits_ = name_ + " by host indices";
      } else {
        TORCH_CHECK(tensor.dim() == 0 && !writes, name_,
                    ": Expected all tensors to be on the same device, but found cuda and ", tensor.device());
      }
      return tensor;
    });
  }

  void inspect_transfer() {
    const std::string way = argument(0).toTensor().is_cuda() ? "copy to the device" : "copy to the host";
    const bool is_non_blocking = argument(2).toBool();
    if (!is_non_blocking) why_host_waits_ = way;
    else if (!PinnedMemory::holds(host_end_->data_ptr())) report("pageable", way);
  }

  c10::IValue on_host(size_t i) {
    const c10::IValue &value = argument(i);
    if (value.isDevice() && value.toDevice().is_cuda()) return c10::Device(twins_.host_type());
    if (value.isStorage() && value.toStorage().device().is_cuda()) return twins_.to_host(value.toStorage());
    if (value.isGenerator()) {
      TORCH_CHECK(value.toGenerator().device().is_cuda(), name_,
                  ": Expected a 'cuda' device type for generator but found 'cpu'");
      return value.toGenerator().get<DeviceGenerator>()->on_host;
    }
    if (value.isNone() && parameters_[i].name() == "generator")
      return default_generator(twins_.device).get<DeviceGenerator>()->on_host;
    return map_tensors(value, [&](const at::Tensor &tensor) { return twins_.to_host(tensor); });
  }

  void compute() {
    for (size_t i = 0; i < parameters_.size(); i++) argument(i) = on_host(i);
    {
      at::AutoDispatchBelowADInplaceOrView below_autograd;
      c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::autocast_dispatch_keyset);
      handle_.redispatchBoxed(c10::DispatchKeySet(twins_.host_key()), &stack_);
    }
    twins_.write_back();
    for (size_t i = first_; i < stack_.size(); i++)
      stack_[i] = map_tensors(stack_[i], [&](const at::Tensor &result) {
        if (host_end_ && result.is_same(*host_end_)) return result;
        return twins_.to_device(result);
      });
  }
};

inline void run_operation(const c10::OperatorHandle &handle, torch::jit::Stack *stack) {
  Operation(handle, *stack).run();
}

constexpr c10::DispatchKeySet kOnDevice(c10::DispatchKey::CUDA);

inline at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                        std::optional<c10::Device> device, std::optional<bool> pin,
                        std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard on(device.value_or(c10::Device(c10::kCUDA)));
  return at::detail::empty_generic(size, &device_memory, kOnDevice, c10::dtype_or_default(dtype), format);
}

inline at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                                std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                                std::optional<c10::Device> device, std::optional<bool>) {
  c10::DeviceGuard on(device.value_or(c10::Device(c10::kCUDA)));
  return at::detail::empty_strided_generic(size, stride, &device_memory, kOnDevice,
                                           c10::dtype_or_default(dtype));
}

inline void record_stream(at::Tensor &tensor, c10::Stream stream) {
  record_use(tensor.storage().data_ptr(), stream_key(stream));
}

}  // namespace emulated
