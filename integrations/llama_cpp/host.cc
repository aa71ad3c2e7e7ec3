#include "integrations/llama_cpp/host.h"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdio>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace moe::ggml {
namespace {

// ggml's records have changed without its interface version, so each release
// must be compared with ggml_abi.h before it is added.
constexpr std::pair kOldest = {0, 12};
constexpr std::pair kNewest = {1, 3};

std::string NameOf(std::pair<int, int> release) {
  return std::to_string(release.first) + "." + std::to_string(release.second);
}

constexpr std::pair<std::string_view, Operation> kOperations[] = {
    {"NONE", Operation::kView},
    {"VIEW", Operation::kView},
    {"RESHAPE", Operation::kView},
    {"PERMUTE", Operation::kView},
    {"TRANSPOSE", Operation::kView},
    {"MUL_MAT", Operation::kProduct},
    {"MUL_MAT_ID", Operation::kExpertProduct},
    {"ADD_ID", Operation::kExpertBias},
    {"GLU", Operation::kGatedUnit},
    {"MUL", Operation::kMultiply},
    {"ADD", Operation::kAdd}};

template <typename Function>
bool Find(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  return function != nullptr;
}

}  // namespace

Host& TheHost() {
  static Host host;
  return host;
}

void Say(std::string_view line) {
  std::fprintf(stderr, "moekit: %.*s\n", static_cast<int>(line.size()),
               line.data());
}

std::string Host::Connect(void* library) {
  if (!Find(library, "ggml_version", version))
    return "this ggml does not say its version";
  std::pair release = {0, 0};
  if (std::sscanf(version(), "%d.%d", &release.first, &release.second) != 2 ||
      release < kOldest || release > kNewest) {
    return std::string("ggml ") + version() + " is not one of " +
           NameOf(kOldest) + " to " + NameOf(kNewest) +
           ", whose interface is known";
  }
  const char* missing = nullptr;
  const auto need = [&](const char* name, auto& function) {
    if (!Find(library, name, function)) missing = name;
  };
  need("ggml_op_name", operation_name);
  need("ggml_glu_op_name", gated_unit_name);
  need("ggml_backend_dev_count", device_count);
  need("ggml_backend_dev_get", device);
  need("ggml_backend_register", add_registry);
  need("ggml_backend_cpu_buffer_type", plain_buffer_type);
  need("ggml_backend_buft_is_host", is_plain_memory);
  need("ggml_backend_buffer_init", new_buffer);
  need("ggml_backend_buffer_get_type", type_of);
  need("ggml_backend_buffer_get_size", size_of);
  need("ggml_nbytes", bytes_of);
  if (missing != nullptr) return std::string("this ggml lacks ") + missing;

  for (size_t i = 0; i < device_count(); ++i) {
    Device* other = device(i);
    const DeviceKind kind = other->kind(other);
    if (kind == DeviceKind::kCpu) cpu = other;
    if (kind == DeviceKind::kGpu || kind == DeviceKind::kIntegratedGpu) {
      return std::string("packed weights could not be sent to the GPU ") +
             other->name(other);
    }
  }
  if (cpu == nullptr) return "ggml has no CPU backend";
  interface_version = cpu->registry->version;
  if (interface_version != 2 && interface_version != 3) {
    return "version " + std::to_string(interface_version) +
           " of ggml's interface is not known";
  }
  Dl_info place = {};
  dladdr(reinterpret_cast<void*>(cpu->open), &place);
  void* backend = dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  if (backend == nullptr || !Find(backend, "GOMP_parallel", parallel) ||
      !Find(backend, "omp_get_max_threads", usual_threads)) {
    return "ggml was built without OpenMP, so its threads cannot be shared";
  }
  return "";
}

Operation Host::OperationOf(const Node& node) const {
  // ggml does not say how many there are, so each is named when it is first
  // met.
  static std::array<std::atomic<std::optional<Operation>>, 256> known;
  if (node.operation >= std::ssize(known)) return Operation::kOther;
  std::optional<Operation> found = known[node.operation];
  if (found) return *found;
  found = Operation::kOther;
  for (const auto& [name, operation] : kOperations) {
    if (name == operation_name(node.operation)) found = operation;
  }
  known[node.operation] = found;
  return *found;
}

}  // namespace moe::ggml
