// The flags that several subcommands take, and the layer that they describe.

#ifndef TOOLS_CLI_COMMON_FLAGS_H_
#define TOOLS_CLI_COMMON_FLAGS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/flags/declare.h"
#include "absl/status/statusor.h"
#include "moe/config/config.h"
#include "moe/io/stored_layer.h"
#include "moe/layer/layer.h"
#include "tools/cli/command.h"

ABSL_DECLARE_FLAG(std::string, config);
ABSL_DECLARE_FLAG(std::string, model);
ABSL_DECLARE_FLAG(std::optional<int64_t>, layer);
ABSL_DECLARE_FLAG(std::string, router);
ABSL_DECLARE_FLAG(std::string, backend);
ABSL_DECLARE_FLAG(std::string, weights);
ABSL_DECLARE_FLAG(std::optional<int>, threads);
// Each subcommand says in its own list what these two mean.
ABSL_DECLARE_FLAG(std::string, output);
ABSL_DECLARE_FLAG(bool, json);

namespace moe::cli {

// `own`, then --router, --backend, --weights and --threads.
std::vector<Flag> OverrideFlags(std::vector<Flag> own);
// The same, and --config.
std::vector<Flag> ConfigFlags(std::vector<Flag> own);
// The same, and --model and --layer.
std::vector<Flag> LayerFlags(std::vector<Flag> own);

// Applies --router, --backend, --weights and --threads, and checks the result.
absl::StatusOr<LayerConfig> WithFlags(LayerConfig config);

struct ChosenLayer {
  // With the model's weights, or else with seeded ones. On ranks, this rank's
  // part, which combines as the job says or else as `combine` does.
  absl::StatusOr<MoELayer> Create(Combine combine = Combine::kSums) const;

  LayerConfig config;
  std::optional<StoredLayer> stored;  // From --model.
  std::string origin;  // For people, as "DIR, layer 3 (mixtral)".
};

// The built-in layer: small, fine-grained, with a shared expert.
inline constexpr std::string_view kDefaultConfig = R"({
  "d_model": 512,
  "router": {"top_k": 4},
  "experts": {"count": 16, "hidden": 256},
  "shared_experts": {"count": 1}
})";

// The config is that of --config, or else of --model, or else `fallback`; then
// WithFlags. Reads no weights.
absl::StatusOr<ChosenLayer> ChooseLayer(
    std::string_view fallback = kDefaultConfig);

// --model, or the operand that a subcommand takes in its place and that then
// becomes its value.
absl::StatusOr<std::string> ModelPath(const std::string& operand);

// --layer, or else all the MoE layers.
std::vector<int64_t> ChosenIndices(const StoredModel& model);

}  // namespace moe::cli

#endif  // TOOLS_CLI_COMMON_FLAGS_H_
