// NCCL's rules. gloo moves the bytes at once, and the clocks show them moving on the group's own stream.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "twins.h"

namespace emulated {

struct PendingWork : c10d::Work {
  Clock done;
  int device;
  // All tensors of the call. Its outputs come first.
  std::vector<at::Tensor> held, outputs;

  bool isCompleted() override { return true; }
  bool isSuccess() const override { return true; }
  std::vector<at::Tensor> result() override { return outputs; }
  void synchronize() override { stream_waits(current_stream(device), done); }
  bool wait(std::chrono::milliseconds) override {
    synchronize();
    held.clear();
    return true;
  }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    synchronize();
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(outputs);
    return future;
  }
  // torch's watchdog keeps the tensors of a work that nobody waited for.
  ~PendingWork() override {
    for (const at::Tensor &tensor : held)
      for (auto [stream, time] : done) record_use(tensor.storage().data_ptr(), stream);
  }
};

// The group's own stream, which first waits for the current one.
inline StreamKey forked_stream(const c10d::ProcessGroup *group, int device) {
  static auto &ids = *new std::map<const c10d::ProcessGroup *, int>;
  Lock lock(state_mutex);
  if (!ids.count(group)) ids[group] = next_stream_id++;
  StreamKey stream = stream_key(device, ids[group]);
  stream_waits(stream, clock_of(current_stream(device)));
  return stream;
}

// A group that serves CPU tensors with the gloo backend which `group` has for the device.
inline c10::intrusive_ptr<c10d::ProcessGroup> host_twin_of(c10d::ProcessGroup &group) {
  auto twin = c10::make_intrusive<c10d::ProcessGroup>(group.getRank(), group.getSize());
  twin->setBackend(c10::kCPU, c10d::ProcessGroup::GLOO, group.getBackend(c10::kCUDA));
  return twin;
}

inline void run_collective(const c10::OperatorHandle &handle, torch::jit::Stack *stack) {
  const std::string &name = handle.schema().name();
  const auto &parameters = handle.schema().arguments();
  const size_t first = stack->size() - parameters.size();
  auto work = c10::make_intrusive<PendingWork>();
  c10::intrusive_ptr<c10d::ProcessGroup> group;
  bool is_async = true;
  size_t bytes = 0;
  Twins twins;
  for (size_t i = 0; i < parameters.size(); i++) {
    c10::IValue &value = (*stack)[first + i];
    if (parameters[i].name() == "async_op") is_async = value.toBool();
    if (parameters[i].name() == "process_group") {
      group = value.toCustomClass<c10d::ProcessGroup>();
      value = host_twin_of(*group);
      continue;
    }
    value = map_tensors(value, [&](const at::Tensor &tensor) {
      TORCH_CHECK(tensor.is_cuda(), name, ": Tensors must be CUDA and dense");
      TORCH_CHECK(tensor.is_non_overlapping_and_dense(), name, ": Tensors must be contiguous");
      work->device = twins.device = tensor.get_device();
      work->held.push_back(tensor);
      if (i == 0) work->outputs.push_back(tensor), bytes += tensor.nbytes();
      return twins.to_host(tensor);
    });
  }
  const StreamKey stream = is_async ? forked_stream(group.get(), work->device) : current_stream(work->device);
  for (size_t i = 0; i < work->held.size(); i++)
    access(work->held[i], stream, i < work->outputs.size(), name);
  work->done = clock_of(stream);
  report("collective", c10::str(name, " ", group->getGroupName(), " ", bytes));

  if (largest_computed && handle.schema().returns().size() == 1) {
    // With shapes only, there is nothing to move.
    stack->resize(first);
    stack->emplace_back(c10::intrusive_ptr<c10d::Work>(work));
    return;
  }
  handle.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  for (size_t i = first; i < stack->size(); i++) {
    c10::IValue &result = (*stack)[i];
    if (result.isCustomClass()) {
      if (auto moving = result.toCustomClass<c10d::Work>()) moving->wait();
      result = c10::intrusive_ptr<c10d::Work>(work);
    } else {
      result = map_tensors(result, [&](const at::Tensor &tensor) { return twins.to_device(tensor); });
    }
  }
  if (!is_async) work->held.clear();
  if (name == "c10d::barrier") host_waits(work->done, "barrier");
}

}  // namespace emulated
