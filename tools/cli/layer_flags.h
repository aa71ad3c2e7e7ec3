// The flags that choose a layer, which several subcommands take.

#ifndef TOOLS_CLI_LAYER_FLAGS_H_
#define TOOLS_CLI_LAYER_FLAGS_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/config/config.h"
#include "moe/io/stored_layer.h"
#include "moe/layer/layer.h"
#include "tools/cli/command.h"

namespace moe::cli {

struct ChosenLayer {
  // With the model's weights, or else with seeded ones. On ranks, this rank's
  // part, which combines as the job says or else as `combine` does.
  absl::StatusOr<MoELayer> Create(Combine combine = Combine::kSums) const;
  // A line on what was read from the model's files, if it is paged.
  std::string PagingText() const;

  LayerConfig config;
  std::optional<StoredLayer> stored;  // From --model.
  std::string origin;  // For people, as "DIR, layer 3 (mixtral)".
  int64_t index = 0;   // From --layer.
  // From --memory, or for experts that do not fit. Otherwise null.
  std::shared_ptr<ExpertCache> cache;
};

struct LayerFlags {
  // --backend, --weights and --threads.
  void AddMachineTo(Parser& parser);
  // The same, and --router.
  void AddOverridesTo(Parser& parser);
  // The same, and --config.
  void AddConfigTo(Parser& parser);
  // The same, and --model and --layer.
  void AddTo(Parser& parser);
  // --memory alone.
  void AddMemoryTo(Parser& parser);

  // Applies --router, --backend, --weights and --threads, and checks the
  // result.
  absl::StatusOr<LayerConfig> Apply(LayerConfig base) const;

  // The config is that of --config, or else of --model, or else of `fallback`,
  // by default a small built-in layer; then Apply. Reads no weights.
  absl::StatusOr<ChosenLayer> Choose() const;
  absl::StatusOr<ChosenLayer> Choose(ChosenLayer fallback) const;

  // For a subcommand that takes the model as its operand, or else in --model.
  absl::StatusOr<LayerFlags> WithModel(Operands operands) const;

  // --layer, or else all the MoE layers.
  std::vector<int64_t> Indices(const StoredModel& stored) const;

  std::string config;
  std::string model;
  std::optional<int64_t> layer;
  std::string router;
  std::string backend;
  std::string weights;
  std::string memory;
  std::optional<int64_t> threads;
};

}  // namespace moe::cli

#endif  // TOOLS_CLI_LAYER_FLAGS_H_
