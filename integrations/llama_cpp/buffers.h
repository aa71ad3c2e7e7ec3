// The kind of buffer that llama.cpp loads the plugin's weights into. To ggml
// its tensors read back as they were written.

#ifndef INTEGRATIONS_LLAMA_CPP_BUFFERS_H_
#define INTEGRATIONS_LLAMA_CPP_BUFFERS_H_

#include "integrations/llama_cpp/ggml_abi.h"

namespace moe::ggml {

BufferType* PackedBuffers();

bool IsInPackedBuffer(const Node& node);

// Says what has been packed since the last call, if anything.
void ReportNewWeights();

}  // namespace moe::ggml

#endif  // INTEGRATIONS_LLAMA_CPP_BUFFERS_H_
