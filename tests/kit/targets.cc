#include "tests/kit/targets.h"

#include <string>
#include <string_view>

#include "absl/cleanup/cleanup.h"
#include "moe/kernels/cpu.h"

namespace moe::kit {

void OnEachTarget(absl::FunctionRef<void(std::string_view)> body) {
  const absl::Cleanup restore = [] { UseInstructionSet(""); };
  for (const std::string& name : InstructionSets()) {
    UseInstructionSet(name);
    body(name);
  }
}

}  // namespace moe::kit
