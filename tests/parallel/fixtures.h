// Small layers, and each rank's part of what one process has.

#ifndef TESTS_PARALLEL_FIXTURES_H_
#define TESTS_PARALLEL_FIXTURES_H_

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "moe/io/stored_layer.h"
#include "tests/kit/matchers.h"
#include "tests/kit/trial.h"
#include "tests/parallel/job.h"

namespace moe {

using SharedRanks = const std::shared_ptr<Ranks>&;

inline constexpr int64_t kWidth = 24;

// Seven experts divide by no number of ranks but one. The odd width pads bf16.
inline LayerConfig Config(std::string_view changes = "{}") {
  LayerConfig config = kit::ConfigWith(R"({
    "d_model": 24,
    "router": {"type": "sigmoid_aux_free", "top_k": 3},
    "experts": {"count": 7, "hidden": 13, "bias": true},
    "shared_experts": {"count": 1, "gated": true},
    "backend": {"threads": 1}})",
                                       changes)
                           .value();
  if (const char* backend = std::getenv("MOE_TEST_BACKEND"))
    config.backend.type = backend;
  return config;
}

inline MoELayer PartOf(const MoELayer& whole, const Parallelism& parallelism) {
  return StoredLayer::Of(whole).Load(whole.config(), parallelism).value();
}

// The tokens of `rank`, if the ranks hold `counts` in turn.
inline std::vector<int64_t> TokensOf(int rank,
                                     std::span<const int64_t> counts) {
  std::vector<int64_t> tokens(counts[rank]);
  std::iota(tokens.begin(), tokens.end(),
            std::reduce(counts.begin(), counts.begin() + rank));
  return tokens;
}

// The part that `spec` holds of an array in the shape of the whole parameter.
inline std::vector<float> HeldOf(std::span<const float> whole,
                                 const ParameterSpec& spec) {
  if (spec.held.empty()) return {whole.begin(), whole.end()};
  const int64_t size = spec.size() / std::ssize(spec.held);
  std::vector<float> part;
  for (const int32_t expert : spec.held) {
    const std::span<const float> values = whole.subspan(expert * size, size);
    part.insert(part.end(), values.begin(), values.end());
  }
  return part;
}

inline Tensor Rows(std::vector<float>& values) {
  return {values.data(), std::ssize(values) / kWidth, kWidth};
}

inline std::string TempPath(std::string_view name, int rank = 0) {
  return absl::StrCat(testing::TempDir(), "/", name, rank);
}

inline std::string Contents(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

}  // namespace moe

#endif  // TESTS_PARALLEL_FIXTURES_H_
