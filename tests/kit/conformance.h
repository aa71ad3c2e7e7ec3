// The checks that every router and every kind of expert must pass. They need
// no knowledge of the plugin: docs/plugins.md says what each one asks.

#ifndef TESTS_KIT_CONFORMANCE_H_
#define TESTS_KIT_CONFORMANCE_H_

#include <span>
#include <string_view>

#include "absl/status/status.h"
#include "moe/config/config.h"

namespace moe::kit {

// A small layer of odd sizes, as JSON, to which a plugin's section is added.
inline constexpr std::string_view kSmallLayer = R"({
  "d_model": 37,
  "router": {"top_k": 2},
  "experts": {"count": 6, "hidden": 21}
})";

struct ConformanceCheck {
  const char* name;
  // The error says what is wrong with the plugins that `config` names.
  absl::Status (*run)(const LayerConfig& config);
};

std::span<const ConformanceCheck> ConformanceChecks();

}  // namespace moe::kit

#endif  // TESTS_KIT_CONFORMANCE_H_
