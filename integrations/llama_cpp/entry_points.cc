// The two ways in. Whichever is used first decides whether the plugin works.

#include <dlfcn.h>

#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <exception>
#include <string>

#include "integrations/llama_cpp/backend.h"
#include "integrations/llama_cpp/host.h"
#include "moe/kernels/cpu.h"

namespace moe::ggml {
namespace {

constexpr char kCountDevices[] = "ggml_backend_dev_count";

std::atomic<bool> decided = false;

// A handle of the library that holds `address`, which also finds what that
// library depends on, however it was loaded.
void* LibraryAt(const void* address) {
  Dl_info place = {};
  if (dladdr(address, &place) == 0) return nullptr;
  return dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
}

// `address` is in libggml. True at most once.
bool ShouldJoin(const void* address) try {
  if (decided.exchange(true)) return false;
  void* library = LibraryAt(address);
  std::string problem = library == nullptr ? "ggml is not a shared library"
                                           : TheHost().Connect(library);
  const char* simd = std::getenv("MOEKIT_SIMD");
  if (problem.empty() && simd != nullptr && !UseInstructionSet(simd)) {
    problem = std::string("MOEKIT_SIMD is \"") + simd + "\", but this CPU has:";
    for (const std::string& name : InstructionSets()) problem += " " + name;
  }
  if (!problem.empty()) Say("taking nothing: " + problem);
  return problem.empty();
} catch (const std::exception&) {
  return false;
}

}  // namespace

// For GGML_BACKEND_PATH.
extern "C" Registry* ggml_backend_init() {
  return ShouldJoin(__builtin_return_address(0)) ? TheRegistry()
                                                 : EmptyRegistry();
}

// For LD_PRELOAD. llama.cpp counts the devices before it loads a model. To join
// any earlier would stop some builds from loading their own backends.
extern "C" size_t ggml_backend_dev_count() {
  static std::atomic<void*> found = nullptr;
  if (found == nullptr) {
    void* next = dlsym(RTLD_NEXT, kCountDevices);
    // Python loads its libraries where RTLD_NEXT does not look.
    if (next == nullptr) {
      if (void* caller = LibraryAt(__builtin_return_address(0)))
        next = dlsym(caller, kCountDevices);
    }
    if (next == nullptr || next == ggml_backend_dev_count) return 0;
    found = next;
  }
  const auto count = reinterpret_cast<size_t (*)()>(found.load());
  if (!decided && count() > 0 && ShouldJoin(found))
    TheHost().add_registry(TheRegistry());
  return count();
}

}  // namespace moe::ggml
