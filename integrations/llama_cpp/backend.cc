#include "integrations/llama_cpp/backend.h"

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <memory>
#include <new>
#include <optional>
#include <string>
#include <string_view>

#include "integrations/llama_cpp/buffers.h"
#include "integrations/llama_cpp/host.h"
#include "integrations/llama_cpp/patterns.h"
#include "integrations/llama_cpp/products.h"
#include "integrations/llama_cpp/shared_threads.h"
#include "moe/base/context.h"

namespace moe::ggml {
namespace {

constexpr char kName[] = "moekit";
constexpr char kDescription[] = "moekit's CPU kernels";
constexpr uint8_t kIdentity[16] = {'m', 'o', 'e', 'k', 'i', 't'};

// What one of llama.cpp's contexts computes with.
class Session {
 public:
  static Session& Of(Backend* backend) {
    return *static_cast<Session*>(backend->state);
  }

  explicit Session(Backend* cpu) : cpu_(cpu) {}
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() {
    cpu_->destroy(cpu_);
    if (std::getenv("MOEKIT_COUNTS") == nullptr) return;
    Say("ran " + std::to_string(summed_) + " expert blocks whole, " +
        std::to_string(networks_) + " other gated networks and " +
        std::to_string(products_) + " single products, and handed back " +
        std::to_string(handed_back_) + " operations");
  }

  void SetThreads(int count) {
    threads_->set_workers(count);
    Registry* registry = TheHost().cpu->registry;
    reinterpret_cast<void (*)(Backend*, int)>(
        registry->find_function(registry, kSetThreads))(cpu_, count);
  }

  Status Compute(Graph& graph) {
    ReportNewWeights();
    for (int i = 0; i < graph.node_count;) {
      const Node& node = *graph.nodes[i];
      if (!HasWork(node)) {
        ++i;
      } else if (!IsProduct(node)) {
        const int first = i;
        for (; i < graph.node_count && !IsProduct(*graph.nodes[i]); ++i)
          handed_back_ += HasWork(*graph.nodes[i]) ? 1 : 0;
        Graph part = graph.Part(first, i);
        const Status status = cpu_->compute(cpu_, &part);
        if (status != Status::kOk) return status;
      } else if (const auto network = MatchGatedNetwork(graph, i)) {
        RunGatedNetwork(context_, *network);
        ++(network->weights == nullptr ? networks_ : summed_);
        i = network->end;
      } else {
        RunProduct(context_, node);
        ++products_;
        ++i;
      }
    }
    return Status::kOk;
  }

 private:
  Backend* cpu_;
  std::shared_ptr<SharedThreads> threads_ = std::make_shared<SharedThreads>();
  Context context_{threads_};
  int64_t summed_ = 0;
  int64_t networks_ = 0;
  int64_t products_ = 0;
  int64_t handed_back_ = 0;
};

Status Compute(Backend* backend, Graph* graph) try {
  return Session::Of(backend).Compute(*graph);
} catch (const std::bad_alloc&) {
  return Status::kOutOfMemory;
} catch (const std::exception& error) {
  Say(error.what());
  return Status::kFailed;
}

void SetThreads(Backend* backend, int count) {
  Session::Of(backend).SetThreads(count);
}

Backend* Open(Device* /*device*/, const char* /*options*/);

Device MakeDevice(BufferType* (*buffer_type)(Device*)) {
  return {
      .name = [](Device*) -> const char* { return kName; },
      .description = [](Device*) -> const char* { return kDescription; },
      .memory = [](Device*, size_t* free,
                   size_t* total) { *free = *total = 0; },
      .kind = [](Device*) { return DeviceKind::kAccelerator; },
      .describe =
          [](Device*, DeviceFacts* facts) {
            *facts = {kName, kDescription, {}, DeviceKind::kAccelerator};
          },
      .open = Open,
      .buffer_type = buffer_type,
      .can_compute = [](Device*, const Node* node) { return Claims(*node); },
      .can_read =
          [](Device*, BufferType* type) {
            return type == PackedBuffers() || TheHost().is_plain_memory(type);
          },
      .registry = TheRegistry()};
}

Device* TheDevice() {
  static Device device = MakeDevice([](Device*) { return PackedBuffers(); });
  return &device;
}

Backend* Open(Device* /*device*/, const char* /*options*/) try {
  // llama.cpp takes the memory for weights from the device that is registered,
  // and that for activations from the backend's. With the CPU's kind for those,
  // the two backends share them, and nothing is copied.
  static Device computing =
      MakeDevice([](Device*) { return TheHost().plain_buffer_type(); });
  Backend* cpu = TheHost().cpu->open(TheHost().cpu, nullptr);
  if (cpu == nullptr) return nullptr;
  auto session = std::make_unique<Session>(cpu);
  return new Backend{.identity = kIdentity,
                     .name = [](Backend*) -> const char* { return kName; },
                     .destroy =
                         [](Backend* backend) {
                           delete &Session::Of(backend);
                           delete backend;
                         },
                     .compute = Compute,
                     .device = &computing,
                     .state = session.release()};
} catch (const std::exception&) {
  return nullptr;
}

}  // namespace

Registry* TheRegistry() {
  static Registry registry = {
      .version = TheHost().interface_version,
      .name = [](Registry*) -> const char* { return kName; },
      .device_count = [](Registry*) -> size_t { return 1; },
      .device = [](Registry*, size_t) { return TheDevice(); },
      .find_function =
          [](Registry*, const char* name) {
            return std::string_view(name) == kSetThreads
                       ? reinterpret_cast<void*>(SetThreads)
                       : nullptr;
          }};
  return &registry;
}

Registry* EmptyRegistry() {
  static Registry registry = {
      .version = TheHost().interface_version,
      .name = [](Registry*) { return "moekit (idle)"; },
      .device_count = [](Registry*) -> size_t { return 0; }};
  return &registry;
}

}  // namespace moe::ggml
