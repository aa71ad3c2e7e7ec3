#include "formats/column_guard.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "moe/simd/quantize.h"

namespace moe {
namespace {

// Fewer rows say too little about the size of a column.
constexpr int64_t kLeastRows = 8;
// Bounds on how many times smaller than the usual column a guarded one is. One
// that is smaller still is taken to be dead.
constexpr float kLeastRatio = 3;
constexpr float kMostRatio = 4096;

// Each small column's ratio and index, the smallest column first.
std::vector<std::pair<float, int64_t>> SmallColumns(const Band& band) {
  const ConstTensor& values = band.values;
  std::vector<std::pair<float, int64_t>> small;
  if (values.rows < kLeastRows) return small;
  std::array<float, kLongestBlock> squares{};
  for (int64_t row = 0; row < values.rows; ++row) {
    const float* weights = values.Row(row);
    for (int64_t col = 0; col < values.cols; ++col)
      squares[col] += weights[col] * weights[col];
  }
  float mean = 0;  // Which sets the size of the rounding errors.
  for (const float square : squares) mean += square;
  mean /= static_cast<float>(values.cols);
  for (int64_t col = 0; col < values.cols; ++col) {
    if (squares[col] * (kLeastRatio * kLeastRatio) < mean &&
        squares[col] * (kMostRatio * kMostRatio) > mean) {
      small.emplace_back(std::sqrt(mean / squares[col]), col);
    }
  }
  std::ranges::sort(small, std::ranges::greater());
  return small;
}

}  // namespace

// The aim is the least sum of squared errors, in which a guarded column counts
// many times. If the weights that are left could take any value, the best one
// for this weight would be its own less gains . errors, with
//   gains = (I + the sum of reaches reaches^T over those weights)^-1 reaches.
// Going backwards, each weight updates that inverse by Sherman and Morrison.
ColumnGuard::ColumnGuard(const Band& band) {
  const std::vector<std::pair<float, int64_t>> small = SmallColumns(band);
  const int64_t count = band.padded;
  const int64_t n = std::min({std::ssize(small), kMostColumns, count / 8});
  if (n == 0) return;
  columns_ = n;
  reaches_.resize(count * n);
  gains_.resize(count * n);
  for (int64_t j = 0; j < n; ++j) {
    const auto [ratio, col] = small[j];
    alignas(64) std::array<float, kLongestBlock> unit{};
    // If the input were as large as the column is small, this would be `ratio`.
    // Its power of 3/4 costs less where the input is not.
    unit[col] = std::sqrt(ratio * std::sqrt(ratio));
    Rotate(std::span(unit).first(count));
    for (int64_t i = 0; i < count; ++i) reaches_[i * n + j] = unit[i];
  }

  std::vector<double> inverse(n * n);
  for (int64_t j = 0; j < n; ++j) inverse[j * n + j] = 1;
  for (int64_t turn = count - 1; turn >= 0; --turn) {
    const int64_t start = IndexAt(turn, count) * n;
    std::array<double, kMostColumns> product{};
    for (int64_t j = 0; j < n; ++j) {
      for (int64_t k = 0; k < n; ++k)
        product[k] += inverse[j * n + k] * reaches_[start + j];
    }
    double divisor = 1;
    for (int64_t j = 0; j < n; ++j) divisor += product[j] * reaches_[start + j];
    for (int64_t j = 0; j < n; ++j) {
      const double gain = product[j] / divisor;
      gains_[start + j] = static_cast<float>(gain);
      for (int64_t k = 0; k < n; ++k) inverse[j * n + k] -= gain * product[k];
    }
  }
}

}  // namespace moe
