// Runs code on each instruction set that both the build and the CPU have.

#ifndef TESTS_KIT_TARGETS_H_
#define TESTS_KIT_TARGETS_H_

#include <string_view>

#include "absl/functional/function_ref.h"

namespace moe::kit {

// A layer keeps the target that it was created on, so create it in `body`.
void OnEachTarget(absl::FunctionRef<void(std::string_view target)> body);

}  // namespace moe::kit

#endif  // TESTS_KIT_TARGETS_H_
