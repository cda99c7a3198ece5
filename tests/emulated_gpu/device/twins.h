// CPU tensors over the memory of one call's device tensors, and the way back.
#pragma once
#include <ATen/core/ivalue.h>

#include "memory.h"

namespace emulated {

template <class Function>
c10::IValue map_tensors(const c10::IValue &value, Function &&function) {
  if (value.isTensor()) return value.toTensor().defined() ? c10::IValue(function(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const c10::IValue &item : value.toListRef()) mapped.push_back(map_tensors(item, function));
  return mapped;
}

class Twins {
 public:
  // With this the twins are meta tensors, so that a kernel computes nothing.
  bool shapes_only = false;
  int device = -1;

  c10::DeviceType host_type() const { return shapes_only ? c10::kMeta : c10::kCPU; }
  c10::DispatchKey host_key() const { return shapes_only ? c10::DispatchKey::Meta : c10::DispatchKey::CPU; }

  c10::Storage to_host(const c10::Storage &storage) {
    for (auto &pair : storages_)
      if (pair.on_device.is_alias_of(storage)) return pair.on_host;
    c10::DataPtr data(shapes_only ? nullptr : storage.mutable_data(), c10::Device(host_type()));
    c10::Storage twin({}, storage.nbytes(), std::move(data), c10::GetAllocator(host_type()), true);
    storages_.push_back({storage, twin});
    return twin;
  }

  at::Tensor to_host(const at::Tensor &tensor) {
    if (!tensor.is_cuda()) return tensor;
    for (auto &pair : tensors_)
      if (pair.on_device.is_same(tensor)) return pair.on_host;
    tensors_.push_back({tensor, shaped_like(tensor, to_host(tensor.storage()), host_key())});
    return tensors_.back().on_host;
  }

  at::Tensor to_device(const at::Tensor &tensor) {
    for (auto &pair : tensors_)
      if (pair.on_host.is_same(tensor)) return pair.on_device;
    return shaped_like(tensor, to_device(tensor.storage()), c10::DispatchKey::CUDA);
  }

  // Carries over what the kernel resized, or pointed at other memory.
  void write_back() {
    for (auto &[on_device, on_host] : storages_) {
      if (on_host.nbytes() == on_device.nbytes()) continue;
      on_device.set_data_ptr_noswap(copy_of(on_host));
      on_device.set_nbytes(on_host.nbytes());
    }
    for (auto &[on_device, on_host] : tensors_) {
      c10::TensorImpl *target = on_device.unsafeGetTensorImpl();
      if (c10::Storage storage = to_device(on_host.storage()); !storage.is_alias_of(on_device.storage()))
        target->set_storage_keep_dtype(storage);
      if (on_device.sizes() != on_host.sizes() || on_device.strides() != on_host.strides() ||
          on_device.storage_offset() != on_host.storage_offset())
        target->set_sizes_and_strides(on_host.sizes(), on_host.strides(), on_host.storage_offset());
    }
  }

 private:
  template <class Kind>
  struct Pair {
    Kind on_device, on_host;
  };
  std::vector<Pair<c10::Storage>> storages_;
  std::vector<Pair<at::Tensor>> tensors_;

  static at::Tensor shaped_like(const at::Tensor &like, c10::Storage storage, c10::DispatchKey key) {
    auto made =
        at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
    made.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
    made._set_conj(like.is_conj());
    made._set_neg(like.is_neg());
    return made;
  }

  c10::DataPtr copy_of(const c10::Storage &on_host) const {
    c10::DataPtr data = allocate_block(on_host.nbytes(), device);
    if (on_host.nbytes() && on_host.data()) memcpy(data.get(), on_host.data(), on_host.nbytes());
    return data;
  }

  c10::Storage to_device(const c10::Storage &storage) {
    for (auto &pair : storages_)
      if (pair.on_host.is_alias_of(storage)) return pair.on_device;
    storages_.push_back(
        {c10::Storage({}, storage.nbytes(), copy_of(storage), &device_memory, true), storage});
    return storages_.back().on_device;
  }
};

}  // namespace emulated
