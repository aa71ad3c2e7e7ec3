#include "tests/docs/examples.h"

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "moe/simd/rows.h"

namespace moe::docs {
namespace {

constexpr int64_t kTokens = 8;
constexpr int64_t kWidth = 64;

std::vector<std::pair<const char*, int (*)()>>& Programs() {
  static absl::NoDestructor<std::vector<std::pair<const char*, int (*)()>>> all;
  return *all;
}

}  // namespace

Scope::Scope()
    : values(4 * kTokens * kWidth),
      config(R"({"d_model": 64, "router": {"top_k": 2},
                 "experts": {"count": 8, "hidden": 32}})"),
      layer(MoELayer::FromJson(config).value()),
      context(layer.NewContext()) {
  FillRandom(RandomKey(1), 0, 1, values);
  float* next = values.data();
  for (Tensor* tensor : {&x, &y, &grad_x, &grad_y}) {
    *tensor = {next, kTokens, kWidth};
    next += kTokens * kWidth;
  }
  batch.x = x;
  if (ExitStatus(layer.Forward(context, batch, y, &cache)) != 0) std::abort();
}

Example::Example(const char* place, int (*program)()) {
  Programs().emplace_back(place, program);
}

int ExitStatus(const absl::Status& status) {
  if (!status.ok()) std::puts(status.ToString().c_str());
  return status.ok() ? 0 : 1;
}

}  // namespace moe::docs

int main() {
  namespace fs = std::filesystem;
  const fs::path model = fs::absolute("tests/pretrained/cases/granitemoe");
  const char* folder = std::getenv("TEST_TMPDIR");
  if (folder == nullptr) return 2;
  fs::current_path(folder);
  fs::create_directory_symlink(model, "granite");
  bool passed = !moe::docs::Programs().empty();
  for (const auto& [place, program] : moe::docs::Programs()) {
    const bool ran = program() == 0;
    std::printf("%s: %s\n", place, ran ? "ran" : "FAILED");
    passed = passed && ran;
  }
  return passed ? 0 : 1;
}
