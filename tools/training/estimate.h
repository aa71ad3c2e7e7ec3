// The mean of a few measurements, and how far off it may be.

#ifndef TOOLS_TRAINING_ESTIMATE_H_
#define TOOLS_TRAINING_ESTIMATE_H_

#include <cmath>
#include <optional>
#include <span>

namespace moe {

struct Estimate {
  // There is at least one value.
  static Estimate Of(std::span<const double> values);
  // Of a[i] - b[i]. What a pair shares, such as its data, cancels.
  static Estimate OfDifferences(std::span<const double> a,
                                std::span<const double> b);

  // Whether the true mean may be 0, which one value cannot rule out.
  bool WithinNoise() const { return !margin || std::abs(mean) <= *margin; }

  double mean = 0;
  // These need two values: their sample standard deviation, and half the width
  // of the mean's 95% confidence interval, by Student's t.
  std::optional<double> spread;
  std::optional<double> margin;
};

}  // namespace moe

#endif  // TOOLS_TRAINING_ESTIMATE_H_
