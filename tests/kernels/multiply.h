// Runs the products on small matrices.

#ifndef TESTS_KERNELS_MULTIPLY_H_
#define TESTS_KERNELS_MULTIPLY_H_

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "moe/base/random.h"
#include "moe/kernels/panels.h"
#include "moe/kernels/product.h"
#include "moe/simd/quantize.h"

namespace moe::kernels_test {

struct Matrix {
  Matrix(int64_t rows, int64_t cols)
      : rows(rows), cols(cols), values(rows * cols) {}

  static Matrix Normal(int64_t rows, int64_t cols, uint64_t seed) {
    Matrix matrix(rows, cols);
    for (size_t i = 0; i < matrix.values.size(); ++i)
      matrix.values[i] = RandomKey(seed).Normal(i);
    return matrix;
  }

  std::span<float> Row(int64_t row) {
    return std::span(values).subspan(row * cols, cols);
  }
  float& operator()(int64_t row, int64_t col) {
    return values[row * cols + col];
  }

  int64_t rows;
  int64_t cols;
  std::vector<float> values;
};

// NaN if `actual` has one.
inline double RelativeError(std::span<const float> actual,
                            std::span<const float> expected) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    const double difference = double{actual[i]} - expected[i];
    error += difference * difference;
    size += double{expected[i]} * expected[i];
  }
  return std::sqrt(error / size);
}

// x . W^T, or x . W.
inline Matrix Exact(Matrix& x, Matrix& w, bool transposed) {
  Matrix y(x.rows, transposed ? w.cols : w.rows);
  for (int64_t r = 0; r < y.rows; ++r) {
    for (int64_t c = 0; c < y.cols; ++c) {
      double sum = 0;
      for (int64_t i = 0; i < x.cols; ++i)
        sum += double{x(r, i)} * (transposed ? w(i, c) : w(c, i));
      y(r, c) = static_cast<float>(sum);
    }
  }
  return y;
}

// Sets `w` to the values that encoded rows stand for.
inline void Decode(const Format& format, std::span<const uint32_t> rows,
                   Matrix& w) {
  for (int64_t r = 0; r < w.rows; ++r)
    format.Decode(&rows[r * format.RowWords(w.cols)], w.Row(r));
}

// The rows of `w`, in whole panels. Replaces its values with those they hold.
inline std::vector<uint32_t> Round(const Format& format, Matrix& w) {
  std::vector<uint32_t> rows(RoundUp(w.rows, kPanel) * format.RowWords(w.cols));
  format.EncodeRows(w.values, w.cols, rows.data());
  Decode(format, rows, w);
  return rows;
}

struct alignas(64) Line {
  uint32_t words[kPanel];
};

inline std::vector<Line> Pack(const Panels& panels,
                              std::span<const uint32_t> rows) {
  std::vector<Line> packed(rows.size() / kPanel);
  for (size_t word = 0; word < rows.size(); word += panels.panel_words())
    panels.Pack(&rows[word], packed[word / kPanel].words);
  return packed;
}

class Collector final : public TileSink {
 public:
  explicit Collector(Matrix& y)
      : stage_{{}, false, {y.values.data(), y.rows, y.cols}} {}

  void Expect(const TileSums& /*sums*/) const override {}
  void Take(const TileSums& sums) const override { ActivateTile(stage_, sums); }

 private:
  ActivationStage stage_;
};

// Multiplies `rows_at_once` rows in each job.
inline Matrix Multiply(const Product& product, const void* weights, Matrix& x,
                       int64_t outputs, int64_t rows_at_once) {
  const int64_t words = product.input().row_words();
  std::vector<uint32_t> prepared(x.rows * words);
  for (int64_t r = 0; r < x.rows; ++r)
    product.input().PrepareRow(DType::kF32, x.Row(r).data(),
                               &prepared[r * words]);
  const ConstTensor inputs(prepared.data(), DType::kF32, x.rows, words, words);
  Matrix y(x.rows, RoundUp(outputs, kPanel));
  const auto workspace = std::make_unique_for_overwrite<Workspace>();
  for (int64_t first = 0; first < x.rows; first += rows_at_once) {
    const RowList rows{inputs, nullptr, first,
                       std::min(rows_at_once, x.rows - first)};
    product.Run({static_cast<const std::byte*>(weights), rows, 0,
                 CeilDiv(outputs, kPanel)},
                *workspace, Collector(y));
  }
  Matrix result(x.rows, outputs);
  for (int64_t r = 0; r < y.rows; ++r) {
    for (int64_t c = 0; product.rotates_outputs() && c < y.cols;
         c += kLongestRotation)
      RotateBack(y.Row(r).subspan(c, std::min(kLongestRotation, y.cols - c)));
    std::ranges::copy(y.Row(r).first(outputs), result.Row(r).begin());
  }
  return result;
}

}  // namespace moe::kernels_test

#endif  // TESTS_KERNELS_MULTIPLY_H_
