// Which backends a test is to run on.

#ifndef TESTS_KIT_BACKENDS_H_
#define TESTS_KIT_BACKENDS_H_

#include <cstdlib>
#include <string>
#include <vector>

#include "moe/plugin/backend.h"

namespace moe::kit {

// The one backend that MOE_TEST_BACKEND names, or null.
inline const char* NamedBackend() { return std::getenv("MOE_TEST_BACKEND"); }

// That one, or else all that are registered but "cuda".
inline std::vector<std::string> BackendsUnderTest() {
  if (NamedBackend() != nullptr) return {NamedBackend()};
  std::vector<std::string> names = Registry<Backend>::Global().Names();
  std::erase(names, "cuda");
  return names;
}

}  // namespace moe::kit

#endif  // TESTS_KIT_BACKENDS_H_
