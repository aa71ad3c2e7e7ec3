// The binary interface of ggml's backends, as far as the plugin uses it, for
// the versions that host.cc accepts. Only the layouts must agree with ggml's.

#ifndef INTEGRATIONS_LLAMA_CPP_GGML_ABI_H_
#define INTEGRATIONS_LLAMA_CPP_GGML_ABI_H_

#include <cstddef>
#include <cstdint>

namespace moe::ggml {

struct Backend;
struct Buffer;  // Its layout varies even within a release.
struct BufferType;
struct Device;
struct Registry;

// An entry that may be null, and is.
using Absent = void (*)();

enum class Status : int { kOutOfMemory = -2, kFailed = -1, kOk = 0 };
enum class DeviceKind : int { kCpu, kGpu, kIntegratedGpu, kAccelerator };

inline constexpr int kF32 = 0;
inline constexpr int kI32 = 26;

// A tensor, and the operation that computes it.
struct Node {
  static constexpr int32_t kIsOutput = 2;
  static constexpr int32_t kIsWanted = 16;

  const Node* Whole() const { return viewed == nullptr ? this : viewed; }

  int type;
  Buffer* buffer;
  int64_t length[4];  // The innermost first.
  size_t stride[4];   // In bytes.
  int operation;
  int32_t arguments[16];
  int32_t flags;
  Node* inputs[10];
  Node* viewed;  // Never a view itself.
  size_t view_offset;
  std::byte* data;
  char name[64];
  void* attachment;  // For the backend that owns the buffer.
};

struct Graph {
  Graph Part(int first, int end) const {
    return {.node_count = end - first,
            .nodes = nodes + first,
            .readers = readers,
            .slots = slots,
            .slot_is_taken = slot_is_taken,
            .slot_nodes = slot_nodes};
  }

  int capacity;
  int node_count;
  int leaf_count;
  Node** nodes;
  void* not_read[3];
  // How many operations read each node, by its slot in a hash table.
  const int32_t* readers;
  size_t slots;
  const uint32_t* slot_is_taken;  // A bit each.
  Node* const* slot_nodes;
  std::byte room_for_the_rest[128];
};

struct BufferCalls {
  void (*destroy)(Buffer*);
  void* (*memory)(Buffer*);
  Status (*add)(Buffer*, Node*);
  void (*fill)(Buffer*, Node*, uint8_t value, size_t offset, size_t bytes);
  void (*write)(Buffer*, Node*, const void* from, size_t offset, size_t bytes);
  void (*read)(Buffer*, const Node*, void* to, size_t offset, size_t bytes);
  Absent strided_and_direct_copies[3];
  void (*fill_all)(Buffer*, uint8_t value);
  Absent forget_nodes;
  Absent batched_copies[3];  // Older versions do not read these.
};

// A BufferType, in the two versions of the interface.
struct BufferType2 {
  const char* (*name)(BufferType*);
  Buffer* (*allocate)(BufferType*, size_t bytes);
  size_t (*alignment)(BufferType*);
  Absent largest;
  size_t (*bytes_for)(BufferType*, const Node*);
  Absent is_plain_memory;
  Device* device;
  void* state;
};

struct BufferType3 {
  const char* (*name)(BufferType*);
  Buffer* (*allocate)(BufferType*, size_t bytes);
  Absent allocate_for_many;
  size_t (*alignment)(BufferType*);
  Absent largest;
  size_t (*bytes_for)(BufferType*, const Node*);
  Absent bytes_for_many;
  Absent is_plain_memory;
  Device* device;
  void* state;
};

struct Backend {
  const uint8_t* identity;  // Sixteen bytes.
  const char* (*name)(Backend*);
  void (*destroy)(Backend*);
  Absent queued_copies[5];
  Absent wait;
  Absent plans[4];
  Status (*compute)(Backend*, Graph*);
  Absent events[2];
  Absent reorder;
  Device* device;
  void* state;
};

// The start of a record that ggml has filled with zeros.
struct DeviceFacts {
  const char* name;
  const char* description;
  size_t memory[2];
  DeviceKind kind;
};

struct Device {
  const char* (*name)(Device*);
  const char* (*description)(Device*);
  void (*memory)(Device*, size_t* free, size_t* total);
  DeviceKind (*kind)(Device*);
  void (*describe)(Device*, DeviceFacts*);
  Backend* (*open)(Device*, const char* options);
  BufferType* (*buffer_type)(Device*);
  Absent host_buffers[2];
  bool (*can_compute)(Device*, const Node*);
  bool (*can_read)(Device*, BufferType*);
  Absent wants_to_take_over;
  Absent events[3];
  Registry* registry;
  void* state;
};

struct Registry {
  int version;
  const char* (*name)(Registry*);
  size_t (*device_count)(Registry*);
  Device* (*device)(Registry*, size_t index);
  void* (*find_function)(Registry*, const char* name);
  void* state;
};

}  // namespace moe::ggml

#endif  // INTEGRATIONS_LLAMA_CPP_GGML_ABI_H_
