// The device's generators. As on a GPU, a seed gives other numbers than it does on the CPU.
#pragma once
#include <ATen/CPUGeneratorImpl.h>

#include "clocks.h"

namespace emulated {

struct DeviceGenerator : c10::GeneratorImpl {
  at::Generator on_host = at::detail::createCPUGenerator();
  uint64_t given_seed = 0;

  explicit DeviceGenerator(int device)
      : GeneratorImpl(c10::Device(c10::kCUDA, device), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override {
    given_seed = seed;
    on_host.set_current_seed(seed ^ 0x5eed);
  }
  uint64_t current_seed() const override { return given_seed; }
  uint64_t seed() override { return on_host.seed(); }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const c10::TensorImpl &state) override {
    on_host.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return on_host.unsafeGetGeneratorImpl()->get_state();
  }
  GeneratorImpl *clone_impl() const override {
    auto *twin = new DeviceGenerator(device_.index());
    twin->on_host = on_host.clone();
    return twin;
  }
};

inline at::Generator &default_generator(int device) {
  static auto &generators = *new std::map<int, at::Generator>;
  Lock lock(state_mutex);
  at::Generator &generator = generators[device];
  if (!generator.defined()) generator = at::make_generator<DeviceGenerator>(device);
  return generator;
}

}  // namespace emulated
