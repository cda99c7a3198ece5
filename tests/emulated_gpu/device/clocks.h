// Work runs at once, so streams exist only as vector clocks. They say which work a real GPU would have
// finished before which other work.
#pragma once
#include <map>
#include <mutex>

#include "reports.h"

namespace emulated {

constexpr int kMostDevices = 16;
// Names a stream among those of all devices.
using StreamKey = int;
// For each stream, how many of its operations are known to have finished.
using Clock = std::map<StreamKey, uint64_t>;
using Lock = std::lock_guard<std::recursive_mutex>;

// Shared state is never destroyed, because tensors outlive static objects at exit.
inline auto &state_mutex = *new std::recursive_mutex;
inline auto &stream_clocks = *new std::map<StreamKey, Clock>;
inline auto &host_clock = *new Clock;
inline int device_count = 1, next_stream_id = 1;
inline thread_local int this_device = 0;
inline thread_local int stream_ids[kMostDevices] = {};

inline StreamKey stream_key(int device, int id) { return device * 1000000 + id; }
inline StreamKey current_stream(int device) { return stream_key(device, stream_ids[device]); }

inline void learn(Clock &learner, const Clock &known) {
  Lock lock(state_mutex);
  for (auto [stream, time] : known) learner[stream] = std::max(learner[stream], time);
}

// The time of a new operation on `stream`. It comes after all that the host has waited for.
inline uint64_t enqueue(StreamKey stream) {
  Lock lock(state_mutex);
  learn(stream_clocks[stream], host_clock);
  return ++stream_clocks[stream][stream];
}

inline Clock clock_of(StreamKey stream) {
  Lock lock(state_mutex);
  return stream_clocks[stream];
}

inline void stream_waits(StreamKey stream, const Clock &until) {
  Lock lock(state_mutex);
  learn(stream_clocks[stream], until);
}

inline void host_waits(const Clock &until, const std::string &why) {
  learn(host_clock, until);
  report("sync", why);
}

}  // namespace emulated
