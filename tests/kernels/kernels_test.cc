// The formats, the row functions and the product kernels against plain double
// precision, on every SIMD target. It needs nothing but Highway's headers, so
// that it also builds for other architectures: see run_on_arm.sh.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <numeric>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "backends/highway/kernels/product.h"
#include "hwy/highway.h"
#include "moe/base/random.h"
#include "moe/formats/format.h"
#include "moe/formats/minifloat.h"
#include "moe/simd/quantize.h"
#include "moe/simd/scores.h"
#include "moe/simd/top_k.h"
#include "moe/simd/transpose.h"

namespace moe {
namespace {

using Type = Format::Type;

int checks = 0;
int failures = 0;

void ExpectAtMost(double value, double limit, const std::string& what) {
  ++checks;
  if (value <= limit) return;
  ++failures;
  std::printf("FAILED %s: %g is over %g\n", what.c_str(), value, limit);
}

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

double RelativeError(std::span<const float> actual,
                     std::span<const float> expected) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(double{actual[i]} - expected[i], 2);
    size += std::pow(double{expected[i]}, 2);
  }
  return std::sqrt(error / size);
}

// x . W^T, or x . W.
Matrix Exact(Matrix& x, Matrix& w, bool transposed) {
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

struct alignas(64) Line {
  uint32_t words[kPanel];
};

// Packs `w`, and replaces its values with those that the format holds.
std::vector<Line> Pack(const Format& format, Matrix& w) {
  const int64_t row_words = format.RowWords(w.cols);
  std::vector<uint32_t> rows(RoundUp(w.rows, kPanel) * row_words);
  for (int64_t r = 0; r < w.rows; ++r) {
    format.Encode(w.Row(r), &rows[r * row_words]);
    format.Decode(&rows[r * row_words], w.Row(r));
  }
  std::vector<Line> packed(CeilDiv(w.rows, kPanel) * row_words);
  for (int64_t panel = 0; panel < CeilDiv(w.rows, kPanel); ++panel) {
    TransposeWords(&rows[panel * kPanel * row_words], row_words, kPanel,
                   row_words, packed[panel * row_words].words, kPanel);
  }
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
Matrix Multiply(const Product& product, const std::vector<Line>& packed,
                Matrix& x, int64_t outputs, int64_t rows_at_once) {
  const int64_t words = product.input().row_words();
  std::vector<uint32_t> prepared(x.rows * words);
  for (int64_t r = 0; r < x.rows; ++r)
    product.input().PrepareRow(DType::kF32, x.Row(r).data(),
                               &prepared[r * words]);
  const ConstTensor inputs(prepared.data(), DType::kF32, x.rows, words, words);
  Matrix y(x.rows, RoundUp(outputs, kPanel));
  const auto workspace = std::make_unique<Workspace>();
  for (int64_t first = 0; first < x.rows; first += rows_at_once) {
    const RowList rows{inputs, nullptr, first,
                       std::min(rows_at_once, x.rows - first)};
    product.Run({packed[0].words, rows, 0, CeilDiv(outputs, kPanel)},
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

double ToleranceOf(const Product& product) {
  switch (product.input().arithmetic()) {
    case Arithmetic::kF32:
      return 2e-6;
    case Arithmetic::kBF16:
      return 3e-3;
    case Arithmetic::kInt8:
      return 1e-2;
    case Arithmetic::kInt16:
      return 2e-4;
  }
  return 0;
}

void CheckProduct(const Product& product, const std::vector<Line>& packed,
                  Matrix& x, const Matrix& expected, const std::string& what) {
  const Matrix together = Multiply(product, packed, x, expected.cols, x.rows);
  ExpectAtMost(RelativeError(together.values, expected.values),
               ToleranceOf(product), what);
  for (const int64_t rows : {1, 2, 3, 4}) {
    ExpectAtMost(
        RelativeError(Multiply(product, packed, x, expected.cols, rows).values,
                      together.values),
        0, what + ", in other batches");
  }
}

void CheckFormat(const Format& format, int64_t rows, int64_t cols,
                 const std::string& what) {
  const TileKernels kernels = TileKernels::ForThisCpu();
  Matrix w = Matrix::Normal(rows, cols, 1);
  // Runs of very different sizes reach subnormal fp8 and several mxfp4 passes.
  for (int64_t r = 0; r < rows; r += 3) {
    for (int64_t c = 0; c < cols; ++c)
      w(r, c) = std::ldexp(w(r, c), -static_cast<int>((c / 32 * 5 + r) % 17));
  }
  std::ranges::fill(w.Row(1), 0.0F);
  const std::vector<Line> packed = Pack(format, w);

  Matrix x = Matrix::Normal(11, cols, 2);
  for (int64_t c = 7; c < cols; c += 150) x(3, c) *= 50;
  CheckProduct(Product::Forward(kernels, format, cols), packed, x,
               Exact(x, w, false), what);
  Matrix grad = Matrix::Normal(11, rows, 3);
  CheckProduct(Product::Transposed(kernels, format, rows, cols), packed, grad,
               Exact(grad, w, true), what + ", transposed");
}

// With one weight in each row, a product returns the stored values.
void CheckWeightsAreExact(const Format& format, const std::string& what) {
  constexpr int64_t kCols = 256;
  Matrix w = Matrix::Normal(kPanel, kCols, 4);
  for (size_t i = 0; i < w.values.size(); ++i) {
    w.values[i] = std::ldexp(
        w.values[i],
        -static_cast<int>(format.type == Type::kFp8 ? i % 19 : i / 32 % 23));
  }
  const std::vector<Line> packed = Pack(format, w);
  Matrix identity(kCols, kCols);
  for (int64_t i = 0; i < kCols; ++i) identity(i, i) = 1;
  Matrix y =
      Multiply(Product::Forward(TileKernels::ForThisCpu(), format, kCols),
               packed, identity, kPanel, kCols);
  double worst = 0;
  for (int64_t r = 0; r < kPanel; ++r) {
    for (int64_t c = 0; c < kCols; ++c)
      worst = std::max(
          worst, std::abs(y(c, r) - w(r, c)) / (std::abs(w(r, c)) + 1e-30));
  }
  ExpectAtMost(worst, 1e-4, what + ", single weights");
}

void CheckRounding(const std::string& target) {
  struct Bound {
    Type type;
    double error;
    double bits;
  };
  // ggml's Q4_0 has an error of 0.086 at 4.5 bits on such weights.
  for (const auto [type, error, bits] : {Bound{Type::kF32, 0, 32},
                                         {Type::kBF16, 0.002, 16},
                                         {Type::kF16, 3e-4, 16},
                                         {Type::kInt8, 0.0075, 8.1},
                                         {Type::kInt4, 0.076, 4.35},
                                         {Type::kMxfp4, 0.12, 4.25},
                                         {Type::kFp8, 0.027, 8.25},
                                         {Type::kInt4Grouped, 0.125, 4.25}}) {
    const Format format{type};
    const Matrix original = Matrix::Normal(16, 768, 5);
    Matrix rounded = original;
    Pack(format, rounded);
    const std::string what = target + " " + std::string(format.name());
    ExpectAtMost(RelativeError(rounded.values, original.values), error,
                 what + " rounding");
    ExpectAtMost(static_cast<double>(format.RowWords(768)) * 32 / 768, bits,
                 what + " bits a weight");
  }
  for (uint32_t code = 0; code < 256; ++code) {
    if ((code & 0x7F) != 0x7F)
      ExpectAtMost(E4M3::FromFloat(E4M3::ToFloat(code)) ^ code, 0,
                   "E4M3 round trip");
  }
}

void CheckRowFunctions(const std::string& target) {
  for (const int64_t count : {3, 60, 256, 1025}) {
    Matrix logits = Matrix::Normal(1, count, 6);
    std::vector<int32_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::ranges::greater(),
                             [&](int32_t i) { return logits.values[i]; });
    int32_t best[8];
    const std::span<int32_t> found = TopK(logits.values, best);
    ExpectAtMost(std::equal(found.begin(), found.end(), order.begin()) ? 0 : 1,
                 0, target + " top-k");

    std::vector<float> expected = logits.values;
    for (float& value : expected) value = std::exp(value);
    const double sum = std::accumulate(expected.begin(), expected.end(), 0.0);
    for (float& value : expected) value = static_cast<float>(value / sum);
    Softmax(logits.values, logits.values);
    ExpectAtMost(RelativeError(logits.values, expected), 1e-6,
                 target + " softmax");
  }
}

template <typename T>
void CheckTransposition(const std::string& target) {
  for (const auto& [rows, cols] : {std::pair(1, 5), {64, 128}, {131, 67}}) {
    std::vector<T> from(size_t{1} * rows * cols);
    for (size_t i = 0; i < from.size(); ++i)
      from[i] = static_cast<T>(RandomKey(7).Bits(i));
    std::vector<T> to(from.size());
    Transpose(sizeof(T), from.data(), cols, rows, cols, to.data(), rows);
    int wrong = 0;
    for (int i = 0; i < rows * cols; ++i)
      wrong += to[i % cols * rows + i / cols] != from[i];
    ExpectAtMost(wrong, 0, target + " transposition");
  }
}

void CheckTarget(const std::string& target) {
  std::printf("%s, %d columns a tile\n", target.c_str(),
              static_cast<int>(TileKernels::ForThisCpu().strip_width));
  for (const std::string& name : Format::Names()) {
    const Format format = Format::FromName(name).value_or(Format());
    const std::string what = std::string(target).append(" ").append(name);
    CheckFormat(format, 5, 21, what);
    CheckFormat(format, 301, 130, what);
    CheckFormat(format, 70, 1237, what);
  }
  CheckFormat({Type::kFp8, 24}, 9, 100, target + " fp8 in groups of 24");
  CheckFormat({Type::kInt4Grouped, 32}, 9, 100,
              target + " int4_grouped in groups of 32");
  CheckWeightsAreExact({Type::kMxfp4}, target + " mxfp4");
  CheckWeightsAreExact({Type::kFp8}, target + " fp8");
  CheckRounding(target);
  CheckRowFunctions(target);
  CheckTransposition<uint8_t>(target);
  CheckTransposition<uint16_t>(target);
  CheckTransposition<uint32_t>(target);
  CheckTransposition<uint64_t>(target);
}

}  // namespace
}  // namespace moe

int main() {
#ifdef HWY_COMPILE_ONLY_STATIC
  moe::CheckTarget(hwy::TargetName(HWY_STATIC_TARGET));
#else
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    moe::CheckTarget(hwy::TargetName(target));
  }
#endif
  std::printf("%d of %d checks failed\n", moe::failures, moe::checks);
  return moe::failures == 0 && moe::checks > 0 ? 0 : 1;
}
