// The tokens that `moe run` runs, from a file or from a seed.

#ifndef TOOLS_CLI_RUN_INPUT_H_
#define TOOLS_CLI_RUN_INPUT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/config/config.h"
#include "moe/routing/batch.h"

namespace moe::cli {

struct RunInput {
  static absl::StatusOr<RunInput> FromFile(const std::string& path,
                                           int64_t d_model);
  static RunInput Seeded(const LayerConfig& config, int64_t tokens);

  // A view of this object.
  Batch AsBatch() const;

  int64_t tokens = 0;
  int64_t d_model = 0;
  std::vector<float> x;
  std::optional<std::vector<float>> grad_output;
  std::vector<int32_t> token_ids;
  std::vector<uint8_t> mask;
};

}  // namespace moe::cli

#endif  // TOOLS_CLI_RUN_INPUT_H_
