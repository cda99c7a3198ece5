// Device memory and pinned memory. Each block of device memory remembers its last uses, to find races.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <sys/mman.h>

#include <set>

#include "clocks.h"

namespace emulated {

// Operations on tensors with more elements than this only work out shapes. Zero means no limit.
inline int64_t largest_computed = 0;
inline int64_t bytes_used[kMostDevices], bytes_at_peak[kMostDevices];
// Blocks of this size are mapped, so that pages which are never written cost nothing.
constexpr size_t kMappedBytes = 1 << 18;
constexpr size_t kAlignment = 512;

struct Access {
  StreamKey stream;
  uint64_t time;
  size_t begin, end;
  bool writes;
  std::string operation;

  std::string describe() const {
    return c10::str(operation, writes ? " writes" : " reads", " on stream ", stream);
  }
};

struct Block {
  void *data;
  size_t size;
  int device;
  StreamKey home;
  std::vector<Access> accesses;
  // The streams for which the allocator would wait before it used the block again.
  std::set<StreamKey> recorded;
};

inline void *aligned_bytes(size_t size) {
  return aligned_alloc(kAlignment, (size / kAlignment + 1) * kAlignment);
}

// For each side stream, the uses of its freed blocks that may still be running.
inline auto &unfinished_uses = *new std::map<StreamKey, std::vector<Access>>;

// torch's caching allocator hands a freed block at once to the stream on which it was made. The default
// stream can reuse it at any time. A side stream may first wait, so its next blocks inherit those uses.
inline void free_block(void *context) {
  std::unique_ptr<Block> block(static_cast<Block *>(context));
  std::string race;
  {
    Lock lock(state_mutex);
    bytes_used[block->device] -= block->size;
    stream_waits(block->home, host_clock);
    for (const Access &access : block->accesses) {
      if (access.time <= stream_clocks[block->home][access.stream] || block->recorded.count(access.stream))
        continue;
      if (block->home == stream_key(block->device, 0))
        race = c10::str(block->size, " bytes freed on stream ", block->home, " while ", access.describe());
      else
        unfinished_uses[block->home].push_back(
            {access.stream, access.time, 0, SIZE_MAX, access.writes, "on freed memory, " + access.operation});
    }
  }
  if (block->size >= kMappedBytes) munmap(block->data, block->size);
  else free(block->data);
  if (!race.empty()) report("race", race);
}

inline c10::DataPtr allocate_block(size_t size, int device) {
  void *data = nullptr;
  if (size >= kMappedBytes) {
    data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    TORCH_CHECK(data != MAP_FAILED, "The host has no room for ", size, " bytes of the emulated device.");
  } else if (size) {
    // All ones is NaN, which shows a read of memory that was never written.
    data = memset(aligned_bytes(size), largest_computed ? 0 : 0xFF, size);
  }
  Lock lock(state_mutex);
  StreamKey stream = current_stream(device);
  Access owner{stream, enqueue(stream), 0, size, true, "its last owner"};
  std::erase_if(unfinished_uses[stream],
                [&](const Access &use) { return use.time <= stream_clocks[stream][use.stream]; });
  std::vector<Access> earlier = unfinished_uses[stream];
  earlier.push_back(owner);
  bytes_used[device] += size;
  bytes_at_peak[device] = std::max(bytes_at_peak[device], bytes_used[device]);
  return {data, new Block{data, size, device, stream, earlier, {}}, free_block,
          c10::Device(c10::kCUDA, device)};
}

inline Block *block_of(const c10::DataPtr &pointer) {
  return pointer.get_deleter() == free_block ? static_cast<Block *>(pointer.get_context()) : nullptr;
}

inline void record_use(const c10::DataPtr &pointer, StreamKey stream) {
  Lock lock(state_mutex);
  if (Block *block = block_of(pointer)) block->recorded.insert(stream);
}

// Notes that `operation` uses the tensor, and reports any earlier use that a GPU might run at the same time.
inline void access(const at::Tensor &tensor, StreamKey stream, bool writes, const std::string &operation) {
  Block *block = block_of(tensor.storage().data_ptr());
  if (!block || !tensor.numel()) return;
  size_t begin = tensor.storage_offset() * tensor.itemsize();
  size_t end = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                                tensor.storage_offset());
  TORCH_CHECK(end <= block->size, operation, ": illegal memory access, past a storage of ", block->size,
              " bytes");
  std::string race;
  {
    Lock lock(state_mutex);
    Access now{stream, enqueue(stream), begin, end, writes, operation};
    std::erase_if(block->accesses, [&](const Access &old) {
      bool is_before = old.time <= stream_clocks[stream][old.stream];
      if (!is_before && (writes || old.writes) && old.begin < end && begin < old.end)
        race = c10::str(now.describe(), " while ", old.describe());
      bool is_covered = is_before && begin <= old.begin && old.end <= end && (writes || !old.writes);
      return is_covered || old.time <= host_clock[old.stream];
    });
    block->accesses.push_back(now);
  }
  if (!race.empty()) report("race", race);
}

struct HostBacked : c10::Allocator {
  void copy_data(void *to, const void *from, size_t size) const override { memcpy(to, from, size); }
};

struct DeviceMemory : HostBacked {
  c10::DataPtr allocate(size_t size) override { return allocate_block(size, this_device); }
};

struct PinnedMemory : HostBacked {
  static inline auto &sizes = *new std::map<const char *, size_t>;

  c10::DataPtr allocate(size_t size) override {
    void *data = aligned_bytes(size);
    report("pin", std::to_string(size));
    Lock lock(state_mutex);
    sizes[static_cast<char *>(data)] = size;
    return {data, data, unpin, c10::Device(c10::kCPU)};
  }

  static void unpin(void *data) {
    Lock lock(state_mutex);
    sizes.erase(static_cast<char *>(data));
    free(data);
  }

  static bool holds(const void *data) {
    Lock lock(state_mutex);
    auto after = sizes.upper_bound(static_cast<const char *>(data));
    return after != sizes.begin() && data <= std::prev(after)->first + std::prev(after)->second;
  }
};

inline auto &device_memory = *new DeviceMemory;
inline auto &pinned_memory = *new PinnedMemory;

}  // namespace emulated
