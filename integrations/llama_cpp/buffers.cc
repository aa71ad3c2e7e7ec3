#include "integrations/llama_cpp/buffers.h"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <deque>
#include <exception>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "integrations/llama_cpp/backend.h"
#include "integrations/llama_cpp/file_pages.h"
#include "integrations/llama_cpp/host.h"
#include "integrations/llama_cpp/packed_weight.h"
#include "moe/base/buffer.h"
#include "moe/kernels/cpu.h"

namespace moe::ggml {
namespace {

struct State {
  moe::Buffer memory;
  std::deque<PackedWeight> weights;
};

// ggml has no call that gives a buffer's state back.
struct States {
  static States& Global() {
    static auto* const kAll = new States;
    return *kAll;
  }

  std::mutex mutex;
  std::map<Buffer*, State> of;
};

State& StateOf(Buffer* buffer) {
  const std::lock_guard lock(States::Global().mutex);
  return States::Global().of.at(buffer);
}

struct Unreported {
  static Unreported& Global() {
    static auto* const kAll = new Unreported;
    return *kAll;
  }

  std::mutex mutex;
  std::atomic<int64_t> matrices = 0;
  int64_t bytes = 0;
  std::set<std::string_view> formats;
};

Status Add(Buffer* buffer, Node* node) try {
  if (!PackedWeight::Suits(*node)) return Status::kOk;
  PackedWeight& weight = StateOf(buffer).weights.emplace_back(*node);
  node->attachment = &weight;
  Unreported& news = Unreported::Global();
  const std::lock_guard lock(news.mutex);
  ++news.matrices;
  news.bytes += weight.bytes();
  news.formats.insert(weight.format().name());
  return Status::kOk;
} catch (const std::exception&) {
  return Status::kOutOfMemory;
}

// Calls body(first byte) with a tensor as ggml has it.
template <typename Body>
void Unpacked(const Node& node, bool changes, const Body& body) {
  const PackedWeight* weight = PackedWeight::Of(*node.Whole());
  if (weight == nullptr) return body(node.data);
  std::vector<std::byte> bytes(TheHost().bytes_of(node.Whole()));
  weight->Read(bytes.data());
  body(bytes.data() + (node.data - node.Whole()->data));
  if (changes) weight->Write(bytes.data());
}

void Write(Buffer* /*buffer*/, Node* node, const void* from, size_t offset,
           size_t bytes) {
  if (node->viewed != nullptr || PackedWeight::Of(*node) == nullptr ||
      bytes != TheHost().bytes_of(node)) {
    return Unpacked(*node, true, [&](std::byte* first) {
      std::memcpy(first + offset, from, bytes);
    });
  }
  PackedWeight::Of(*node)->Write(static_cast<const std::byte*>(from));
  DropFilePages(from, bytes);
}

void Read(Buffer* /*buffer*/, const Node* node, void* to, size_t offset,
          size_t bytes) {
  static std::once_flag warned;
  std::call_once(warned, [&] {
    Say(std::string("ggml reads ") + node->Whole()->name +
        " back, which is slow if it does so for every token");
  });
  Unpacked(*node, false,
           [&](std::byte* first) { std::memcpy(to, first + offset, bytes); });
}

constexpr BufferCalls kCalls = {
    .destroy =
        [](Buffer* buffer) {
          const std::lock_guard lock(States::Global().mutex);
          States::Global().of.erase(buffer);
        },
    .memory = [](Buffer* buffer) { return StateOf(buffer).memory.As<void>(); },
    .add = Add,
    .fill =
        [](Buffer*, Node* node, uint8_t value, size_t offset, size_t bytes) {
          Unpacked(*node, true, [&](std::byte* first) {
            std::memset(first + offset, value, bytes);
          });
        },
    .write = Write,
    .read = Read,
    // Packing only moves bytes.
    .fill_all =
        [](Buffer* buffer, uint8_t value) {
          std::memset(StateOf(buffer).memory.As<void>(), value,
                      TheHost().size_of(buffer));
        }};

Buffer* Allocate(BufferType* type, size_t bytes) try {
  State state{moe::Buffer(static_cast<int64_t>(bytes))};
  Buffer* buffer = TheHost().new_buffer(type, kCalls, nullptr, bytes);
  const std::lock_guard lock(States::Global().mutex);
  States::Global().of.insert_or_assign(buffer, std::move(state));
  return buffer;
} catch (const std::exception&) {
  return nullptr;
}

template <typename Record>
BufferType* PackedBuffersAs() {
  static Record type = {
      .name = [](BufferType*) { return "moekit"; },
      .allocate = Allocate,
      .alignment = [](BufferType*) -> size_t { return kCacheLine; },
      .bytes_for = [](BufferType*, const Node* node) -> size_t {
        return PackedWeight::Suits(*node) ? PackedWeight(*node).bytes()
                                          : TheHost().bytes_of(node);
      },
      .device = TheRegistry()->device(TheRegistry(), 0)};
  return reinterpret_cast<BufferType*>(&type);
}

}  // namespace

BufferType* PackedBuffers() {
  return TheHost().interface_version == 2 ? PackedBuffersAs<BufferType2>()
                                          : PackedBuffersAs<BufferType3>();
}

bool IsInPackedBuffer(const Node& node) {
  return node.buffer != nullptr &&
         TheHost().type_of(node.buffer) == PackedBuffers();
}

void ReportNewWeights() {
  Unreported& news = Unreported::Global();
  if (news.matrices == 0) return;
  const std::lock_guard lock(news.mutex);
  if (news.matrices == 0) return;
  std::string formats;
  for (const std::string_view name : news.formats)
    formats.append(formats.empty() ? "" : ", ").append(name);
  Say("multiplying " + std::to_string(news.matrices) + " tensors (" +
      std::to_string(CeilDiv(news.bytes, 1'000'000)) + " MB of " + formats +
      ") with " + InstructionSetName() + ", for ggml " + TheHost().version());
  news.matrices = news.bytes = 0;
  news.formats.clear();
}

}  // namespace moe::ggml
