// The ggml that the plugin was loaded beside. Its functions are looked up at
// run time, so the plugin also loads harmlessly into a process without one.

#ifndef INTEGRATIONS_LLAMA_CPP_HOST_H_
#define INTEGRATIONS_LLAMA_CPP_HOST_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "integrations/llama_cpp/ggml_abi.h"

namespace moe::ggml {

enum class Operation : uint8_t {
  kOther,
  kView,  // Or anything else that computes nothing.
  kProduct,
  kExpertProduct,
  kExpertBias,
  kGatedUnit,
  kMultiply,
  kAdd,
};

// Runs body(argument) on each of `threads`.
using ParallelCall = void (*)(void (*body)(void*), void* argument,
                              unsigned threads, unsigned flags);

struct Host {
  // From a handle of dlopen. Returns why the plugin cannot work with this ggml,
  // or nothing. It calls only what is the same in every version until it knows.
  std::string Connect(void* library);

  // The numbers of operations change from version to version.
  Operation OperationOf(const Node& node) const;

  const char* (*version)();
  const char* (*operation_name)(int);
  const char* (*gated_unit_name)(int);
  size_t (*device_count)();
  Device* (*device)(size_t);
  void (*add_registry)(Registry*);
  BufferType* (*plain_buffer_type)();
  bool (*is_plain_memory)(BufferType*);
  Buffer* (*new_buffer)(BufferType*, BufferCalls, void* state, size_t bytes);
  BufferType* (*type_of)(Buffer*);
  size_t (*size_of)(Buffer*);
  size_t (*bytes_of)(const Node*);

  Device* cpu;
  int interface_version = 2;
  // Of the OpenMP that ggml's CPU backend uses.
  ParallelCall parallel;
  int (*usual_threads)();
};

Host& TheHost();

// The name of a function that some backends have, and llama.cpp looks for.
inline constexpr char kSetThreads[] = "ggml_backend_set_n_threads";

// One line on standard error.
void Say(std::string_view line);

}  // namespace moe::ggml

#endif  // INTEGRATIONS_LLAMA_CPP_HOST_H_
