// The row functions, on every SIMD target, against plain loops.

#include "moe/simd/rows.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <numeric>
#include <span>
#include <string_view>
#include <vector>

#include "moe/base/random.h"
#include "moe/simd/scores.h"
#include "moe/simd/top_k.h"
#include "tests/kit/matchers.h"
#include "tests/kit/targets.h"

namespace moe {
namespace {

using Floats = std::vector<float>;
using Ids = std::vector<int32_t>;

constexpr float kGuard = 12345;

// Calls `body` with random rows whose lengths lie around the vector widths.
void ForEachRow(const std::function<void(Floats)>& body) {
  kit::OnEachTarget([&](std::string_view target) {
    for (const int length : {1,  2,  3,  7,  8,   9,   15,  16,  17,  31,
                             33, 60, 64, 65, 128, 160, 256, 257, 384, 1025}) {
      SCOPED_TRACE(::testing::Message() << target << ", length " << length);
      Floats row(length);
      for (int i = 0; i < length; ++i) row[i] = RandomKey(length).Normal(i);
      body(row);
    }
  });
}

Floats Apply(void (*function)(std::span<const float>, std::span<float>),
             Floats row) {
  row.push_back(kGuard);
  const std::span<float> in_place(row.data(), row.size() - 1);
  function(in_place, in_place);
  EXPECT_EQ(row.back(), kGuard);
  row.pop_back();
  return row;
}

Ids Top(const Floats& values, int k) {
  Ids ids(k);
  ids.resize(TopK(values, ids).size());
  return ids;
}

Ids SortedTop(const Floats& values, int k) {
  Ids ids(values.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::stable_sort(ids.begin(), ids.end(), [&](int a, int b) {
    return !std::isnan(values[b]) && !(values[a] <= values[b]);
  });
  ids.resize(std::min<size_t>(k, ids.size()));
  return ids;
}

TEST(Scores, AreAccurateRelativeToEachValue) {
  ForEachRow([](Floats row) {
    for (float& logit : row) logit *= 8;
    double sum = 0;
    for (const double logit : row) sum += std::exp(logit);
    const Floats softmax = Apply(Softmax, row);
    const Floats sigmoid = Apply(Sigmoid, row);
    const Floats root = Apply(SqrtSoftplus, row);
    for (size_t i = 0; i < row.size(); ++i) {
      const double power = std::exp(static_cast<double>(row[i]));
      ASSERT_NEAR(softmax[i] / (power / sum), 1, 1e-5) << row[i];
      ASSERT_NEAR(sigmoid[i] / (power / (1 + power)), 1, 1e-5) << row[i];
      ASSERT_NEAR(root[i] / std::sqrt(std::log1p(power)), 1, 1e-5) << row[i];
    }
  });
}

TEST(Scores, TakeExtremeLogits) {
  kit::OnEachTarget([](std::string_view target) {
    SCOPED_TRACE(target);
    EXPECT_EQ(Apply(Softmax, {1e30, -INFINITY, 1e30}), (Floats{0.5, 0, 0.5}));
    EXPECT_EQ(Apply(Softmax, Floats(4, -INFINITY)), Floats(4, 0.25));
    EXPECT_EQ(Apply(Sigmoid, {-INFINITY, -1e4, 1e4, INFINITY}),
              (Floats{0, 0, 1, 1}));
    EXPECT_EQ(Apply(SqrtSoftplus, {-INFINITY, 1e4}), (Floats{0, 100}));
  });
}

TEST(Scores, KeepNan) {
  ForEachRow([](Floats row) {
    for (const float others : {0.0F, -INFINITY}) {
      for (float& logit : row) logit += others;
      row.back() = NAN;
      for (const auto function : {Softmax, Sigmoid, SqrtSoftplus}) {
        EXPECT_TRUE(std::isnan(Apply(function, row).back())) << others;
      }
    }
  });
}

TEST(TopK, MatchesAStableSortWithTiesInfinitiesAndNan) {
  ForEachRow([](const Floats& distinct) {
    const int length = std::ssize(distinct);
    Floats tied = distinct;
    for (float& value : tied) value = std::round(value);  // Has -0 and 0.
    Floats odd = distinct;
    const Floats specials = {NAN, INFINITY, -NAN, -INFINITY};
    for (int i = 0; i < length; i += 5) odd[length - 1 - i] = specials[i % 4];
    for (const Floats& row : {distinct, tied, odd, Floats(length, -INFINITY),
                              Floats(length, NAN)}) {
      const Ids sorted = SortedTop(row, length);
      for (const int k : {0, 1, 2, 6, 8, 16, 17, length, length + 3}) {
        ASSERT_EQ(Top(row, k),
                  Ids(sorted.begin(), sorted.begin() + std::min(k, length)))
            << "k " << k;
      }
    }
  });
}

Floats MaskedByHand(Floats scores, int groups, int kept, int top) {
  const int size = std::ssize(scores) / groups;
  Floats sums(groups);
  for (int group = 0; group < groups; ++group) {
    const Floats run(&scores[group * size], &scores[group * size] + size);
    for (const int i : SortedTop(run, top)) sums[group] += run[i];
  }
  const Ids order = SortedTop(sums, groups);
  for (int rank = kept; rank < groups; ++rank) {
    std::fill_n(&scores[order[rank] * size], size, -INFINITY);
  }
  return scores;
}

TEST(MaskGroups, KeepsTheBestGroupsAndTheFirstAmongEquals) {
  ForEachRow([](Floats row) {
    // Quarters add up exactly, and often tie.
    for (float& value : row) value = std::round(4 * value) / 4;
    for (const int groups : {2, 3, 5, 8, 32}) {
      if (row.size() % groups != 0) continue;
      for (const int top : {1, 2, 3}) {
        Floats masked = row;
        MaskGroups(masked, groups, groups / 2, top);
        ASSERT_EQ(masked, MaskedByHand(row, groups, groups / 2, top))
            << groups << " groups, top " << top;
      }
    }
  });
}

TEST(MaskGroups, DoesNothingWithoutALimit) {
  const Floats scores = {4, 3, 2, 1};
  for (const auto& [groups, kept] : {std::pair(1, 1), {2, 0}, {2, 2}, {2, 3}}) {
    Floats masked = scores;
    MaskGroups(masked, groups, kept, 2);
    EXPECT_EQ(masked, scores);
  }
}

TEST(Rows, ConvertAddAndMultiply) {
  ForEachRow([](Floats row) {
    const int length = std::ssize(row);
    row[0] = 1 + 0x1p-8F;  // Half way between two bf16 values.
    std::vector<BFloat16> narrow(length);
    ConvertRow(DType::kF32, row.data(), DType::kBF16, narrow.data(), length);
    Floats sum(length + 1, 1);
    AddScaled(2, DType::kBF16, narrow.data(), {sum.data(), row.size()});
    double dot = 0;
    for (int i = 0; i < length; ++i) {
      const float rounded = hwy::F32FromBF16(hwy::BF16FromF32(row[i]));
      ASSERT_EQ(hwy::F32FromBF16(narrow[i]), rounded);
      ASSERT_EQ(sum[i], 1 + 2 * rounded);
      dot += static_cast<double>(rounded) * row[i];
    }
    EXPECT_EQ(sum.back(), 1);
    EXPECT_NEAR(Dot(DType::kBF16, narrow.data(), row), dot, 1e-5 * dot);
  });
}

TEST(Rows, RandomValuesHaveTheirMomentsAndAreTheSameOnEveryTarget) {
  Floats first;
  kit::OnEachTarget([&](std::string_view target) {
    Floats values(20'001);
    FillRandom(RandomKey(3), 5, 2, values);
    if (first.empty()) first = values;
    EXPECT_EQ(values, first) << target;
  });
  double sum = 0;
  double squares = 0;
  for (const double value : first) {
    sum += value;
    squares += (value - 5) * (value - 5);
  }
  EXPECT_NEAR(sum / first.size(), 5, 0.05);
  EXPECT_NEAR(std::sqrt(squares / first.size()), 2, 0.05);
}

}  // namespace
}  // namespace moe
