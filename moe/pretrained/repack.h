// Copies a Hugging Face folder, with other weights for its routed experts.

#ifndef MOE_PRETRAINED_REPACK_H_
#define MOE_PRETRAINED_REPACK_H_

#include <filesystem>
#include <span>

#include "absl/status/status.h"
#include "moe/base/context.h"
#include "moe/pretrained/model_weights.h"

namespace moe {

// `experts` are those of the model at `from`, perhaps converted. All else keeps
// its stored values, and files such as the tokenizer's are copied.
absl::Status Repack(Context& context, const std::filesystem::path& from,
                    std::span<const RoutedExperts> experts,
                    const std::filesystem::path& to);

}  // namespace moe

#endif  // MOE_PRETRAINED_REPACK_H_
