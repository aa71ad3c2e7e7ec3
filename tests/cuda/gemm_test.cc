// The grouped products alone, on small integers, so that every result is exact.
// A block gets many tiles, and so has to switch from one group to another.

#include <cstdint>
#include <span>
#include <vector>

#include "absl/strings/str_cat.h"
#include "backends/cuda/gemm.h"
#include "backends/cuda/gpu.h"
#include "backends/cuda/products.h"
#include "moe/base/random.h"
#include "moe/plugin/backend.h"
#include "moe/simd/rows.h"
#include "tests/cuda/device_values.h"

namespace moe::cuda {
namespace {

using kit::DeviceValues;

// The matrices are [kOutputs, kInputs]. Neither is a whole number of tiles.
constexpr int64_t kOutputs = 264;
constexpr int64_t kInputs = 72;
// The groups repeat these, so the first and the last are empty.
constexpr int64_t kGroupRows[] = {0, 1, 64, 85, 129, 0};

struct Matrix {
  Matrix(int64_t rows, int64_t cols, RandomKey key)
      : cols(cols), values(rows * cols) {
    for (int64_t i = 0; i < rows * cols; ++i)
      values[i] = static_cast<float>(key.Bits(i) % 3) - 1;
  }

  float* operator[](int64_t row) { return values.data() + row * cols; }

  std::vector<char> Bytes(DType type, int copies) const {
    const int64_t size = std::ssize(values) * SizeOf(type);
    std::vector<char> bytes(size * copies);
    for (int i = 0; i < copies; ++i) {
      ConvertRow(DType::kF32, values.data(), type, bytes.data() + i * size,
                 std::ssize(values));
    }
    return bytes;
  }

  int64_t cols;
  std::vector<float> values;
};

// Copies of a matrix, one below the other, on the GPU.
struct Stacked {
  Stacked(const Matrix& matrix, DType type, int copies)
      : memory(matrix.Bytes(type, copies)),
        tensor(memory.span().data(), type,
               std::ssize(matrix.values) / matrix.cols * copies, matrix.cols,
               matrix.cols) {}

  DeviceValues<char> memory;
  Tensor tensor;
};

struct Case {
  Product product;
  DType type;
  DType result;
  By inputs_by;
  By outputs_by;
  bool adds = false;
};

// One round of the groups. There are as many tokens as rows, in another order.
struct Problem {
  static constexpr int64_t kRows = 279;
  static constexpr int64_t kGroups = std::ssize(kGroupRows);

  static int64_t Index(int64_t row, By by) {
    return by == By::kRow ? row : row * 7 % kRows;
  }

  Matrix& ResultOf(Product product) {
    return product == Product::kForward         ? outputs
           : product == Product::kInputGradient ? inputs
                                                : weights;
  }

  void Solve(const Case& given) {
    std::vector<float>& result = ResultOf(given.product).values;
    if (!given.adds) result.assign(result.size(), 0);
    int64_t row = 0;
    for (int64_t group = 0; group < kGroups; ++group) {
      for (const int64_t end = row + kGroupRows[group]; row < end; ++row) {
        const std::span x(inputs[Index(row, given.inputs_by)], kInputs);
        float* y = outputs[Index(row, given.outputs_by)];
        for (int64_t i = 0; i < kOutputs; ++i) {
          const std::span w(weights[group * kOutputs + i], kInputs);
          if (given.product == Product::kForward) {
            y[i] = Dot(DType::kF32, w.data(), x);
          } else if (given.product == Product::kInputGradient) {
            AddScaled(y[i], DType::kF32, w.data(), x);
          } else {
            AddScaled(y[i], DType::kF32, x.data(), w);
          }
        }
      }
    }
  }

  Matrix inputs{kRows, kInputs, RandomKey(1)};
  Matrix outputs{kRows, kOutputs, RandomKey(2)};
  Matrix weights{kGroups * kOutputs, kInputs, RandomKey(3)};
};

void ExpectExact(Context& context, const Case& given) {
  // Over 1500 tiles on an H100.
  const int rounds = 3 * GpuOf(context).multiprocessors() / 2;
  std::vector<int64_t> starts = {0};
  std::vector<int32_t> tokens;
  for (int round = 0; round < rounds; ++round) {
    for (const int64_t rows : kGroupRows)
      starts.push_back(starts.back() + rows);
    for (int64_t row = 0; row < Problem::kRows; ++row)
      tokens.push_back(static_cast<int32_t>(Problem::Index(row, By::kToken)));
  }
  const DeviceValues<int64_t> offsets(starts);
  const DeviceValues<int32_t> tokens_of_rows(tokens);
  const Plan plan{.offsets = offsets.span(),
                  .tokens = tokens_of_rows.span(),
                  .row_bound = starts.back()};
  Problem problem;
  const auto stack = [&](const Matrix& matrix) {
    const bool is_result = &matrix == &problem.ResultOf(given.product);
    return Stacked(matrix, is_result ? given.result : given.type, rounds);
  };
  const Stacked inputs = stack(problem.inputs);
  const Stacked outputs = stack(problem.outputs);
  const Stacked weights = stack(problem.weights);

  const Arena::Scope scope(context.scratch());
  const Products& products = Products::For(context, given.type);
  const auto prepare = [&](const Stacked& rows, By by) {
    return products.Prepare(context, plan, {rows.tensor, by}, given.type,
                            rows.tensor.cols);
  };
  const Stacked* result = &weights;
  if (given.product == Product::kForward) {
    result = &outputs;
    products.Multiply(context, plan, prepare(inputs, given.inputs_by),
                      weights.tensor, outputs.tensor);
  } else if (given.product == Product::kInputGradient) {
    result = &inputs;
    products.MultiplyBack(context, plan, prepare(outputs, given.outputs_by),
                          weights.tensor, inputs.tensor);
  } else {
    products.SumOuterProducts(
        context, PlanView(plan), prepare(outputs, given.outputs_by),
        prepare(inputs, given.inputs_by), weights.tensor, !given.adds);
  }
  problem.Solve(given);
  EXPECT_TRUE(result->memory.Get() ==
              problem.ResultOf(given.product).Bytes(given.result, rounds));
}

TEST(Gemm, IsExactOverManyTilesAndRaggedGroups) {
  Context host(1);
  Context& context =
      host.On(NewBackend({.type = "cuda"}).value()->OpenDevice().value());
  constexpr DType kF32 = DType::kF32;
  for (const DType type : {DType::kBF16, kF32}) {
    const Case cases[] = {
        {Product::kForward, type, type, By::kToken, By::kRow},
        {Product::kForward, type, kF32, By::kRow, By::kRow},
        {Product::kInputGradient, type, type, By::kRow, By::kToken},
        {Product::kInputGradient, type, type, By::kRow, By::kRow},
        {Product::kWeightGradient, type, type, By::kToken, By::kRow},
        {Product::kWeightGradient, type, kF32, By::kRow, By::kToken},
        {Product::kWeightGradient, type, kF32, By::kRow, By::kRow, true}};
    for (const Case& given : cases) {
      SCOPED_TRACE(absl::StrCat(type == kF32 ? "f32" : "bf16", ", case ",
                                &given - cases));
      ExpectExact(context, given);
    }
  }
}

}  // namespace
}  // namespace moe::cuda
