// The formats, the row functions and the product kernels against plain double
// precision, on every instruction set. It needs nothing but Highway's headers,
// so that it also builds for other architectures: see run_on_arm.sh.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "moe/formats/format.h"
#include "moe/formats/ggml_type.h"
#include "moe/formats/minifloat.h"
#include "moe/kernels/column_product.h"
#include "moe/kernels/cpu.h"
#include "moe/kernels/panel_product.h"
#include "moe/kernels/row_product.h"
#include "moe/kernels/turned_product.h"
#include "moe/simd/quantize.h"
#include "moe/simd/scores.h"
#include "moe/simd/top_k.h"
#include "moe/simd/transpose.h"
#include "tests/kernels/multiply.h"

namespace moe::kernels_test {
namespace {

int checks = 0;
int failures = 0;

void ExpectAtMost(double value, double limit, const std::string& what) {
  ++checks;
  if (value <= limit) return;
  ++failures;
  std::printf("FAILED %s: %g is over %g\n", what.c_str(), value, limit);
}

Format Named(std::string_view name, int scale_group = 128) {
  Format format = Format::FromName(name).value_or(Format());
  if (format.name() != name) std::abort();
  format.scale_group = scale_group;
  return format;
}

Panels PanelsFor(const Format& format, int64_t cols) {
  const std::optional<Kernel> kernel = Kernel::For(format);
  if (!kernel) std::abort();
  return {*kernel, format, cols};
}

// What rounding the inputs may cost.
double ToleranceOf(const Product& product) {
  if (product.input().integer()) return 1.7e-2;
  return product.input().type() == DType::kF32 ? 2e-6 : 3e-3;
}

// The error of x . W^T if `x` is rounded as ggml does for this format: to 8
// bits, with a scale for each of its blocks. 0 for a format that is not ggml's.
double GgmlError(const Format& format, Matrix x, Matrix& w) {
  const GgmlType* type = nullptr;
  for (int64_t id = 0; id < 64; ++id) {
    const GgmlType* found = GgmlType::Find(id);
    if (found != nullptr && found->format == format.name()) type = found;
  }
  if (type == nullptr) return 0;
  const Matrix exact = Exact(x, w, false);
  for (int64_t r = 0; r < x.rows; ++r) {
    for (int64_t c = 0; c < x.cols; c += type->weights) {
      const auto block =
          x.Row(r).subspan(c, std::min(type->weights, x.cols - c));
      const float step = LargestMagnitude(block) / 127;
      for (float& value : block) value = step * std::round(value / step);
    }
  }
  return RelativeError(Exact(x, w, false).values, exact.values);
}

void CheckProduct(const Product& product, const void* weights, Matrix& x,
                  const Matrix& expected, const std::string& what,
                  double tolerance = 0) {
  const Matrix together = Multiply(product, weights, x, expected.cols, x.rows);
  ExpectAtMost(RelativeError(together.values, expected.values),
               tolerance > 0 ? tolerance : ToleranceOf(product), what);
  for (const int64_t rows : {1, 2, 5, 9}) {
    ExpectAtMost(
        RelativeError(Multiply(product, weights, x, expected.cols, rows).values,
                      together.values),
        0, what + ", in other batches");
  }
}

void CheckFormat(const Format& format, int64_t rows, int64_t cols,
                 const std::string& what) {
  Matrix w = Matrix::Normal(rows, cols, 1);
  // Runs of very different sizes reach subnormal fp8 and several mxfp4 passes.
  for (int64_t r = 0; r < rows; r += 3) {
    for (int64_t c = 0; c < cols; ++c)
      w(r, c) = std::ldexp(w(r, c), -static_cast<int>((c / 32 * 5 + r) % 17));
  }
  std::ranges::fill(w.Row(1), 0.0F);
  const std::vector<uint32_t> words = Round(format, w);
  const Panels panels = PanelsFor(format, cols);
  const std::vector<Line> packed = Pack(panels, words);
  std::vector<uint32_t> unpacked(words.begin(),
                                 words.begin() + panels.panel_words());
  std::ranges::fill(std::span(unpacked).subspan(3 * panels.row_words()), ~0U);
  panels.Unpack(packed[0].words, 3, kPanel - 3,
                &unpacked[3 * panels.row_words()]);
  ExpectAtMost(
      std::equal(unpacked.begin(), unpacked.end(), words.begin()) ? 0 : 1, 0,
      what + ", unpacked");

  Matrix x = Matrix::Normal(13, cols, 2);
  for (int64_t c = 7; c < cols; c += 150) x(3, c) *= 50;
  const Matrix y = Exact(x, w, false);
  Matrix grad = Matrix::Normal(13, rows, 3);
  const Matrix grad_x = Exact(grad, w, true);
  const Tiles tiles = FloatTilesFor(format);
  CheckProduct(PanelProduct(panels), packed.data(), x, y, what,
               1.001 * GgmlError(format, x, w));
  CheckProduct(TurnedProduct(panels, tiles, rows), packed.data(), grad, grad_x,
               what + ", transposed");

  // The plain products decode every format by the same call.
  if (format.quantized() && format.name() != "mxfp4") return;
  const PlainMatrix plain = {.stored = format,
                             .lines = rows,
                             .line_length = cols,
                             .line_stride = panels.row_words() * 4};
  CheckProduct(RowProduct(plain, {{rows, false}}, tiles), words.data(), x, y,
               what + ", plain");
  CheckProduct(ColumnProduct(plain, {{cols, false}}, tiles), words.data(), grad,
               grad_x, what + ", plain and transposed");
}

// With one weight in each row, a product returns the stored values.
void CheckWeightsAreExact(const Format& format, const std::string& what) {
  constexpr int64_t kCols = 256;
  Matrix w = Matrix::Normal(kPanel, kCols, 4);
  for (size_t i = 0; i < w.values.size(); ++i) {
    w.values[i] = std::ldexp(
        w.values[i],
        -static_cast<int>(format.name() == "fp8" ? i % 19 : i / 32 % 23));
  }
  const Panels panels = PanelsFor(format, kCols);
  const std::vector<Line> packed = Pack(panels, Round(format, w));
  Matrix identity(kCols, kCols);
  for (int64_t i = 0; i < kCols; ++i) identity(i, i) = 1;
  Matrix y =
      Multiply(PanelProduct(panels), packed.data(), identity, kPanel, kCols);
  int wrong = 0;
  for (int64_t r = 0; r < kPanel; ++r) {
    for (int64_t c = 0; c < kCols; ++c)  // A NaN is not close.
      wrong += std::abs(y(c, r) - w(r, c)) <= 1e-4 * std::abs(w(r, c)) ? 0 : 1;
  }
  ExpectAtMost(wrong, 0, what + ", single weights");
}

void CheckNanCode(const std::string& target) {
  const Format format = Named("fp8");
  Matrix w = Matrix::Normal(kPanel, 8, 8);
  std::vector<uint32_t> words = Round(format, w);
  for (int64_t row = 0; row < 8; ++row)
    words[3 * row + 1] |= (row < 4 ? 0x7FU : 0xFFU) << 8 * (row % 4);
  const Panels panels = PanelsFor(format, 8);
  Matrix x = Matrix::Normal(1, 8, 9);
  Matrix y =
      Multiply(PanelProduct(panels), Pack(panels, words).data(), x, kPanel, 1);
  int wrong = 0;
  for (int64_t row = 0; row < kPanel; ++row)
    wrong += std::isnan(y(0, row)) == (row < 8) ? 0 : 1;
  ExpectAtMost(wrong, 0, target + " fp8's NaN");
}

// Sums of 16 bits overflow first where the codes are extreme, and the inputs
// are all of one size, with the signs of the weights.
void CheckWorstCase(const Format& format, const std::string& what) {
  constexpr int64_t kCols = kLongestBlock;
  constexpr uint32_t kCodes[] = {0,          0xFFFFFFFF, 0x77777777,
                                 0x00FF00FF, 0x0000FFFF, 0x0F0F0F0F,
                                 0x7777FFFF, 0x7F7F7F7F};
  const int64_t rows = std::ssize(kCodes);
  const BlockGeometry geometry = format.geometry();
  Matrix w = Matrix::Normal(rows, kCols, 10);
  std::vector<uint32_t> words = Round(format, w);
  const int64_t weights = geometry.block_weights;
  for (int64_t i = 0; i < rows * kCols / weights; ++i) {
    const BlockParts<uint32_t> block =
        PartsOf(geometry, weights, &words[i * geometry.Words(weights)]);
    // The largest table of int4; equal exponents in mxfp4.
    if (format.name() == "int4") std::fill(block.side, block.codes, 0x33333333);
    if (format.name() == "mxfp4")
      std::fill(block.side, block.codes, 0x7F7F7F7F);
    std::fill_n(block.codes, geometry.CodeWords(weights),
                kCodes[i * weights / kCols]);
  }
  Decode(format, words, w);
  const Panels panels = PanelsFor(format, kCols);
  const std::vector<Line> packed = Pack(panels, words);
  // Inputs that fill every `period`-th place are limited by other bounds.
  for (const int64_t period : {1, 2, 4, 16}) {
    Matrix x = w;
    for (int64_t r = 0; r < rows; ++r) {
      if (format.rotated()) Rotate(x.Row(r));
      for (int64_t c = 0; c < kCols; ++c)
        x(r, c) = c % period == 0 ? std::copysign(1.0F, x(r, c)) : 0;
      if (format.rotated()) RotateBack(x.Row(r));
    }
    ExpectAtMost(
        RelativeError(
            Multiply(PanelProduct(panels), packed.data(), x, rows, rows).values,
            Exact(x, w, false).values),
        2e-2, what + ", worst case");
  }
}

void CheckRounding(const std::string& target) {
  struct Bound {
    const char* name;
    double error;
    double bits;
  };
  // ggml's Q4_0 has an error of 0.086 at 4.5 bits on such weights.
  for (const auto [name, error, bits] : {Bound{"f32", 0, 32},
                                         {"bf16", 0.002, 16},
                                         {"f16", 3e-4, 16},
                                         {"int8", 0.0075, 8.1},
                                         {"int4", 0.07, 4.35},
                                         {"mxfp4", 0.12, 4.25},
                                         {"fp8", 0.027, 8.25},
                                         {"int4_grouped", 0.125, 4.25},
                                         {"int4_zero_point", 0.105, 4.25},
                                         {"int8_zero_point", 0.0065, 8.25},
                                         {"affine3", 0.23, 3.25},
                                         {"affine6_f16", 0.026, 6.25},
                                         {"nvfp4", 0.1, 4.625},
                                         {"q8_0", 0.006, 8.5},
                                         {"q6_k", 0.02, 6.59},
                                         {"q5_k", 0.04, 5.5},
                                         {"q4_k", 0.082, 4.5},
                                         {"q4_0", 0.088, 4.5},
                                         {"iq4_nl", 0.09, 4.5},
                                         {"iq4_xs", 0.09, 4.25},
                                         {"mxfp4_gguf", 0.12, 4.25},
                                         {"q3_k", 0.16, 3.46},
                                         {"q2_k", 0.34, 2.625}}) {
    const Format format = Named(name);
    const Matrix original = Matrix::Normal(16, 768, 5);
    Matrix rounded = original;
    Round(format, rounded);
    const std::string what = target + " " + name;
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

// Some inputs are far larger than the rest, and their weights small to match.
// Q4_0's error would be 0.086 at best.
void CheckOutliers(const std::string& target) {
  for (const auto& [spacing, ratio] :
       {std::pair(500, 60.0F), {97, 30}, {41, 10}}) {
    Matrix w = Matrix::Normal(32, 704, 11);
    Matrix x = Matrix::Normal(16, 704, 12);
    for (int64_t c = 7; c < w.cols; c += spacing) {
      for (int64_t r = 0; r < w.rows; ++r) w(r, c) /= ratio;
      for (int64_t r = 0; r < x.rows; ++r) x(r, c) *= ratio;
    }
    const Matrix expected = Exact(x, w, false);
    Round(Named("int4"), w);
    ExpectAtMost(RelativeError(Exact(x, w, false).values, expected.values),
                 0.086, target + " int4 with outliers");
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
  std::printf("%s\n", target.c_str());
  ExpectAtMost(
      UseInstructionSet(target) && InstructionSetName() == target ? 0 : 1, 0,
      target + " is in use");
  for (const std::string& name : Format::Names()) {
    const Format format = Named(name);
    const std::string what = std::string(target).append(" ").append(name);
    CheckFormat(format, 5, 21, what);
    CheckFormat(format, 301, 130, what);
    CheckFormat(format, 70, 1237, what);
    if (IsInteger(PanelsFor(format, 1).kernel().instruction))
      CheckWorstCase(format, what);
  }
  CheckFormat(Named("fp8", 24), 9, 100, target + " fp8 in groups of 24");
  CheckFormat(Named("int4_grouped", 32), 9, 100,
              target + " int4_grouped in groups of 32");
  CheckFormat(Named("affine5", 24), 9, 100,
              target + " affine5 in groups of 24");
  CheckWeightsAreExact(Named("nvfp4"), target + " nvfp4");
  CheckWeightsAreExact(Named("mxfp4"), target + " mxfp4");
  CheckWeightsAreExact(Named("mxfp4_gguf"), target + " mxfp4_gguf");
  CheckWeightsAreExact(Named("fp8"), target + " fp8");
  CheckNanCode(target);
  CheckOutliers(target);
  CheckRounding(target);
  CheckRowFunctions(target);
  CheckTransposition<uint8_t>(target);
  CheckTransposition<uint16_t>(target);
  CheckTransposition<uint32_t>(target);
  CheckTransposition<uint64_t>(target);
}

}  // namespace
}  // namespace moe::kernels_test

int main() {
  namespace test = moe::kernels_test;
  for (const std::string& name : moe::InstructionSets())
    test::CheckTarget(name);
  std::printf("%d of %d checks failed\n", test::failures, test::checks);
  return test::failures == 0 && test::checks > 0 ? 0 : 1;
}
