#include "tests/kit/targets.h"

#include <cstdint>
#include <string_view>

#include "absl/cleanup/cleanup.h"
#include "hwy/targets.h"

namespace moe::kit {

void OnEachTarget(absl::FunctionRef<void(std::string_view)> body) {
  const absl::Cleanup restore = [] { hwy::SetSupportedTargetsForTest(0); };
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    body(hwy::TargetName(target));
  }
}

}  // namespace moe::kit
