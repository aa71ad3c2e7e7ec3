// The program behind moe_conformance_test: one test case for each check.

#include <cstdlib>
#include <ostream>

#include "tests/kit/conformance.h"
#include "tests/kit/matchers.h"
#include "tests/kit/trial.h"

namespace moe::kit {
namespace {

using Conformance = ::testing::TestWithParam<ConformanceCheck>;

TEST_P(Conformance, Holds) {
  const char* changes = std::getenv("MOE_CONFORMANCE_CONFIG");
  ASSERT_NE(changes, nullptr) << "run this with `bazel test`";
  const absl::StatusOr<LayerConfig> config = ConfigWith(kSmallLayer, changes);
  const absl::Status status =
      config.ok() ? GetParam().run(*config) : config.status();
  if (!status.ok()) ADD_FAILURE() << status.message();
}

INSTANTIATE_TEST_SUITE_P(, Conformance,
                         ::testing::ValuesIn(ConformanceChecks().begin(),
                                             ConformanceChecks().end()),
                         [](const auto& info) { return info.param.name; });

}  // namespace

// For GoogleTest's messages.
void PrintTo(const ConformanceCheck& check, std::ostream* out) {
  *out << check.name;
}

}  // namespace moe::kit
