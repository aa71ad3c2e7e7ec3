// What the C++ examples in the docs may take for granted, and how they are run.
// extract.awk writes the code that uses this.

#ifndef TESTS_DOCS_EXAMPLES_H_
#define TESTS_DOCS_EXAMPLES_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "moe/base/status.h"
#include "moe/layer/layer.h"
#include "moe/plugin/router.h"

namespace moe::docs {

// A layer that has run once, into `cache`. The folder "granite" holds a model.
class Scope {
 public:
  Scope();

  std::vector<float> values;  // Of the four tensors.
  std::string config;
  MoELayer layer;
  Context context;
  Tensor x, y, grad_x, grad_y;
  Batch batch;
  Cache cache;
  int64_t steps = 2;
};

// Adds a program, which returns 0 if all went well, to those that are run.
struct Example {
  Example(const char* place, int (*program)());
};

// Prints an error.
int ExitStatus(const absl::Status& status);

template <typename Block>
int Run() {
  return ExitStatus(Block().Run());
}

}  // namespace moe::docs

#endif  // TESTS_DOCS_EXAMPLES_H_
