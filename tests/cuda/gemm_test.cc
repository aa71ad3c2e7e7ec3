// The grouped GEMMs alone, on small integers, so that every result is exact. A
// block gets many tiles, and so has to switch from one group to another.

#include "backends/cuda/gemm.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "backends/cuda/gpu.h"
#include "moe/base/random.h"
#include "moe/plugin/backend.h"
#include "moe/simd/rows.h"
#include "tests/cuda/device_values.h"

namespace moe::cuda {
namespace {

using kit::DeviceValues;

constexpr int kNarrow = 72;
constexpr int kWide = 264;  // Two tiles on Hopper, and three on Ampere.
// The groups repeat these, so the first and the last are empty.
constexpr int kGroupRows[] = {0, 1, 65, 129, 0};

// One of A, B and D, for each group in turn.
class Matrices {
 public:
  explicit Matrices(DType type) : type_(type) {}

  void Add(std::span<const float> values) {
    starts_.push_back(bytes_.size());
    bytes_.resize(bytes_.size() + values.size() * SizeOf(type_));
    ConvertRow(DType::kF32, values.data(), type_,
               bytes_.data() + starts_.back(), std::ssize(values));
  }

  const std::vector<char>& bytes() const { return bytes_; }

  template <typename Pointer>
  std::vector<Pointer> In(const DeviceValues<char>& memory) const {
    std::vector<Pointer> pointers;
    for (const size_t start : starts_)
      pointers.push_back(memory.span().data() + start);
    return pointers;
  }

 private:
  DType type_;
  std::vector<char> bytes_;
  std::vector<size_t> starts_;
};

std::vector<float> SmallIntegers(int64_t count, RandomKey key) {
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i)
    values[i] = static_cast<float>(key.Bits(i) % 3) - 1;
  return values;
}

struct Problem {
  Problem(Product product, bool accumulates, int rows) {
    const bool of_weights = IsWeightGradient(product);
    const int m = of_weights ? kNarrow : rows;
    const int k = of_weights ? rows : kNarrow;
    size = {rows == 0 ? 0 : m, kWide, k};
    const RandomKey key(rows);
    a = SmallIntegers(m * k, key.Split("a"));
    b = SmallIntegers(k * kWide, key.Split("b"));
    expected = d = SmallIntegers(m * kWide, key.Split("d"));
    const bool b_is_turned = IsForward(product);
    b_stride = b_is_turned ? kNarrow : kWide;
    const float* left = a.data();
    const float* right = b.data();
    for (int i = 0; i < size.m * kWide; ++i) {
      const int row = i / kWide;
      const int col = i % kWide;
      float sum = accumulates ? d[i] : 0;
      for (int j = 0; j < k; ++j) {
        sum += left[of_weights ? j * m + row : row * k + j] *
               right[b_is_turned ? col * k + j : j * kWide + col];
      }
      expected[i] = sum;
    }
  }

  GemmSize size;
  int64_t b_stride;
  std::vector<float> a, b, d, expected;
};

void ExpectExact(Context& context, Product product, DType type,
                 bool accumulates) {
  std::vector<Problem> problems;
  for (const int rows : kGroupRows)
    problems.emplace_back(product, accumulates, rows);
  const DType result = HasF32Result(product) ? DType::kF32 : type;
  Matrices a(type);
  Matrices b(type);
  Matrices d(result);
  Matrices expected(result);
  std::vector<GemmSize> sizes;
  // Six tiles or more each time: over 1500 on an H100.
  for (int i = 0; i < 2 * GpuOf(context).multiprocessors(); ++i) {
    for (const Problem& problem : problems) {
      a.Add(problem.a);
      b.Add(problem.b);
      d.Add(problem.d);
      expected.Add(problem.expected);
      sizes.push_back(problem.size);
    }
  }
  const DeviceValues<char> a_memory(a.bytes());
  const DeviceValues<char> b_memory(b.bytes());
  const DeviceValues<char> d_memory(d.bytes());
  const auto strides = [&](int64_t stride) {
    return DeviceValues(std::vector(sizes.size(), stride));
  };
  // The temporaries outlive the GEMM, since freeing waits for it.
  RunGemm(context, {product, type, accumulates, static_cast<int>(sizes.size()),
                    DeviceValues(sizes).span().data(),
                    DeviceValues(a.In<const void*>(a_memory)).span().data(),
                    DeviceValues(b.In<const void*>(b_memory)).span().data(),
                    DeviceValues(d.In<void*>(d_memory)).span().data(),
                    strides(kNarrow).span().data(),
                    strides(problems[0].b_stride).span().data(),
                    strides(kWide).span().data()});
  EXPECT_TRUE(d_memory.Get() == expected.bytes())
      << "product " << static_cast<int>(product) << ", "
      << (type == DType::kF32 ? "f32" : "bf16")
      << (accumulates ? ", adding" : "");
}

TEST(Gemm, IsExactOverManyTilesAndRaggedGroups) {
  Context host(1);
  Context& context =
      host.On(NewBackend({.type = "cuda"}).value()->OpenDevice().value());
  for (const DType type : {DType::kBF16, DType::kF32}) {
    for (const Product product :
         {Product::kForward, Product::kUnroundedForward,
          Product::kInputGradient, Product::kWeightGradient,
          Product::kRoundedWeightGradient}) {
      ExpectExact(context, product, type, false);
    }
    ExpectExact(context, Product::kWeightGradient, type, true);
  }
}

}  // namespace
}  // namespace moe::cuda
