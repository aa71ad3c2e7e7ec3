// The description of a layer, as a struct and as JSON. docs/config.md lists
// the keys. In each section, `options` holds the keys that the plugin reads;
// those are checked when the layer is created.

#ifndef MOE_CONFIG_CONFIG_H_
#define MOE_CONFIG_CONFIG_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "json/value.h"
#include "moe/config/options.h"
#include "moe/formats/format.h"

namespace moe {

// Far above any published model, and low enough that no product overflows.
inline constexpr int64_t kLargestWidth = 1 << 18;
inline constexpr int64_t kMostExperts = 1 << 20;
inline constexpr int64_t kMostThreads = 1024;

struct RouterConfig {
  std::string type = "softmax_top_k";
  int64_t top_k = 0;
  Json::Value options;
};

struct ExpertsConfig {
  std::string type = "swiglu";
  int64_t count = 0;
  int64_t hidden = 0;
  Format weights;
  // Further choices for the router, which return their input.
  int64_t identity_count = 0;
  // The gate weight multiplies an expert's input instead of its output.
  bool weigh_input = false;
  // If not 0, the experts work at this width, between two common projections.
  int64_t latent = 0;
  // One bias is added to the sum of the routed experts.
  bool output_bias = false;
  Json::Value options;
};

// Stored and run as one network of width count * hidden.
struct SharedExpertsConfig {
  // If not set, the type and the options are those of the routed experts, and
  // `options` overrides them one by one.
  std::optional<std::string> type;
  int64_t count = 0;
  std::optional<int64_t> hidden;  // Default: that of the routed experts.
  std::optional<Format> weights;  // Likewise.
  // Multiplies the output by sigmoid(v . x), with v learned.
  bool gated = false;
  Json::Value options;
};

struct BackendConfig {
  std::string type = "highway";
  int threads = 0;  // 0: all the CPUs that the process may use.
  Json::Value options;
};

struct LayerConfig {
  static absl::StatusOr<LayerConfig> FromJson(const Json::Value& json);
  static absl::StatusOr<LayerConfig> FromText(std::string_view text);
  // Errors name the file.
  static absl::StatusOr<LayerConfig> FromFile(
      const std::filesystem::path& path);

  Json::Value ToJson() const;

  // Gives all experts' matrices the format of that name, and keeps their
  // `scale_group`. If the routed experts are already quantised so, or stored in
  // that 16-bit type, nothing changes.
  absl::Status SetWeights(std::string_view name);

  // How many experts the router chooses among.
  int64_t routing_choices() const {
    return experts.count + experts.identity_count;
  }

  int64_t d_model = 0;
  RouterConfig router;
  ExpertsConfig experts;
  SharedExpertsConfig shared_experts;
  BackendConfig backend;
  int64_t seed = 1;
};

// After a matrix's name, the key of the option that gives it its own format.
inline constexpr std::string_view kOwnFormatSuffix = "_weights";

// The format that `key` names, with the `scale_group` of `fallback`.
Format ReadFormatName(Options& options, std::string_view key,
                      const Format& fallback, std::string_view help);

// The format that the keys `weights` and `scale_group` give.
Format ReadFormat(Options& options, const Format& fallback);

// A reader for a plugin's part of `section`. It knows the section's other keys,
// so that it can suggest them for a mistyped one.
Options PluginOptions(const std::string& section, const Json::Value& options);

}  // namespace moe

#endif  // MOE_CONFIG_CONFIG_H_
