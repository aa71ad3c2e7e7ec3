// The plugin as ggml sees it: one accelerator, which llama.cpp offers each
// weight to before the CPU.

#ifndef INTEGRATIONS_LLAMA_CPP_BACKEND_H_
#define INTEGRATIONS_LLAMA_CPP_BACKEND_H_

#include "integrations/llama_cpp/ggml_abi.h"

namespace moe::ggml {

// Needs TheHost() to be connected.
Registry* TheRegistry();
// With no device, for a host that must be given something.
Registry* EmptyRegistry();

}  // namespace moe::ggml

#endif  // INTEGRATIONS_LLAMA_CPP_BACKEND_H_
