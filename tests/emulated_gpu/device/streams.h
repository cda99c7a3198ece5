// Devices, streams and events, as torch asks for them.
#pragma once
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "memory.h"

namespace emulated {

inline int index_of(c10::Device device) { return device.has_index() ? device.index() : this_device; }
inline StreamKey stream_key(const c10::Stream &stream) {
  return stream_key(stream.device_index(), stream.id());
}

// An event is the clock that its stream had when it was recorded.
struct Streams : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  static Stream with_id(Device device, int id) {
    return Stream(Stream::UNSAFE, Device(c10::kCUDA, index_of(device)), id);
  }
  static Clock clock_in(void *event) { return event ? *static_cast<Clock *>(event) : Clock(); }

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return Device(c10::kCUDA, this_device); }
  void uncheckedSetDevice(Device device) const noexcept override { this_device = index_of(device); }
  void setDevice(Device device) const override {
    TORCH_CHECK(index_of(device) < device_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device old = getDevice();
    setDevice(device);
    return old;
  }

  Stream getStream(Device device) const override { return with_id(device, stream_ids[index_of(device)]); }
  Stream getDefaultStream(Device device) const override { return with_id(device, 0); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    Lock lock(state_mutex);
    return with_id(device, next_stream_id++);
  }
  Stream exchangeStream(Stream stream) const override {
    Stream old = getStream(stream.device());
    stream_ids[stream.device_index()] = stream.id();
    return old;
  }
  void recordDataPtrOnStream(const c10::DataPtr &pointer, const Stream &stream) const override {
    record_use(pointer, stream_key(stream));
  }

  void record(void **event, const Stream &stream, c10::DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Clock *>(*event);
    *event = new Clock(clock_of(stream_key(stream)));
  }
  void destroyEvent(void *event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Clock *>(event);
  }
  void block(void *event, const Stream &stream) const override {
    stream_waits(stream_key(stream), clock_in(event));
  }
  double elapsedTime(void *, void *, c10::DeviceIndex) const override { return 1; }

  // All work has run already, so a query says yes, and the host then knows it.
  bool queryEvent(void *event) const override { return learn(host_clock, clock_in(event)), true; }
  bool queryStream(const Stream &stream) const override {
    return learn(host_clock, clock_of(stream_key(stream))), true;
  }

  void synchronizeEvent(void *event) const override { host_waits(clock_in(event), "event"); }
  void synchronizeStream(const Stream &stream) const override {
    host_waits(clock_of(stream_key(stream)), "stream");
  }
  void synchronizeDevice(c10::DeviceIndex) const override {
    Clock all;
    {
      Lock lock(state_mutex);
      for (auto &[stream, clock] : stream_clocks) learn(all, clock);
    }
    host_waits(all, "device");
  }
};

}  // namespace emulated
