// The MoE layers of a GGUF file, by llama.cpp's names for keys and tensors.

#ifndef MOE_PRETRAINED_GGUF_MODEL_H_
#define MOE_PRETRAINED_GGUF_MODEL_H_

#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "moe/io/stored_layer.h"

namespace moe::pretrained {

absl::StatusOr<std::unique_ptr<StoredModel>> OpenGguf(
    const std::filesystem::path& path);

}  // namespace moe::pretrained

#endif  // MOE_PRETRAINED_GGUF_MODEL_H_
