#include "tools/training/estimate.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <functional>
#include <numeric>
#include <span>
#include <vector>

namespace moe {
namespace {

// The 97.5th percentile of Student's t.
double StudentT(size_t degrees) {
  constexpr std::array kFirst = {12.706, 4.303, 3.182, 2.776, 2.571, 2.447};
  if (degrees <= kFirst.size()) return kFirst[degrees - 1];
  // Its series in 1 / degrees, which is good to 0.001 from here on.
  const double inverse = 1 / static_cast<double>(degrees);
  return 1.96 + inverse * (2.372 + inverse * (2.823 + inverse * 2.556));
}

}  // namespace

Estimate Estimate::Of(std::span<const double> values) {
  const auto count = static_cast<double>(values.size());
  const double mean =
      std::accumulate(values.begin(), values.end(), 0.0) / count;
  if (values.size() < 2) return {mean};
  double squares = 0;
  for (const double value : values) squares += std::pow(value - mean, 2);
  const double spread = std::sqrt(squares / (count - 1));
  return {mean, spread,
          StudentT(values.size() - 1) * spread / std::sqrt(count)};
}

Estimate Estimate::OfDifferences(std::span<const double> a,
                                 std::span<const double> b) {
  std::vector<double> differences(std::min(a.size(), b.size()));
  std::ranges::transform(a, b, differences.begin(), std::minus());
  return Of(differences);
}

}  // namespace moe
