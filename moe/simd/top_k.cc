#include "moe/simd/top_k.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "moe/simd/top_k.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "moe/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

// Ranking is quadratic: beyond this many candidates a heap is faster.
constexpr int64_t kMostCandidates = 128;

// Right for any input: ties, NaN and large k.
void TopKByHeap(const float* values, int64_t count, int32_t* indices,
                int64_t k) {
  const auto better = [values](int32_t a, int32_t b) {
    if (std::isnan(values[b])) return std::isnan(values[a]) && a < b;
    return values[a] == values[b] ? a < b : !(values[a] < values[b]);
  };
  for (int32_t i = 0; i < k; ++i) indices[i] = i;
  std::make_heap(indices, indices + k, better);
  for (auto i = static_cast<int32_t>(k); i < count; ++i) {
    if (!better(i, indices[0])) continue;
    std::pop_heap(indices, indices + k, better);
    indices[k - 1] = i;
    std::push_heap(indices, indices + k, better);
  }
  std::sort_heap(indices, indices + k, better);
}

// For each lane, how many of `others` are larger. `count` is a multiple of 4.
HWY_INLINE Ints CountLarger(Floats values, const float* others, int64_t count) {
  const IntTag di;
  const auto tally = [&](Ints sum, float other) MOE_VECTOR_LAMBDA {
    const auto larger =
        hn::RebindMask(di, hn::Lt(values, hn::Set(FloatTag(), other)));
    return hn::MaskedAddOr(sum, larger, sum, hn::Set(di, 1));
  };
  Ints even = hn::Zero(di);
  Ints odd = hn::Zero(di);
  for (int64_t j = 0; j < count; j += 4) {
    even = tally(tally(even, others[j]), others[j + 2]);
    odd = tally(tally(odd, others[j + 1]), others[j + 3]);
  }
  return hn::Add(even, odd);
}

// Deals the values into `buckets` and returns the k-th largest of their
// maxima, which at least k values reach, and seldom many more. Returns NaN if
// the row has one.
HWY_INLINE Floats Threshold(const float* values, int64_t count, int64_t k,
                            int64_t buckets) {
  const FloatTag d;
  HWY_ALIGN float maxima[kMostCandidates];
  Floats sum = hn::Zero(d);
  for (int64_t bucket = 0; bucket < buckets; bucket += LaneCount()) {
    Floats largest = hn::Set(d, -INFINITY);
    for (int64_t i = bucket; i < count; i += buckets) {
      const Floats v =
          LoadSomeOr(-INFINITY, values + i, std::min(LaneCount(), count - i));
      largest = hn::Max(largest, v);
      sum = hn::Add(sum, v);  // Max may drop a NaN.
    }
    hn::Store(largest, d, maxima + bucket);
  }
  if (!hn::AllFalse(d, hn::IsNaN(sum))) return hn::NaN(d);
  Floats threshold = hn::Inf(d);
  for (int64_t bucket = 0; bucket < buckets; bucket += LaneCount()) {
    const Floats v = hn::Load(d, maxima + bucket);
    const auto in_top = hn::Lt(CountLarger(v, maxima, buckets),
                               hn::Set(IntTag(), static_cast<int32_t>(k)));
    threshold =
        hn::MaskedMinOr(threshold, hn::RebindMask(d, in_top), threshold, v);
  }
  return hn::MinOfLanes(d, threshold);
}

// The usual case, with no branch that depends on the values. Gives up on NaN,
// on ties near the top and on too many candidates.
HWY_INLINE bool TopKByThreshold(const float* values, int64_t count,
                                int32_t* indices, int64_t k) {
  const FloatTag d;
  const IntTag di;
  const int64_t buckets = RoundUp(std::min(2 * k, count), LaneCount());
  if (buckets > kMostCandidates) return false;
  const Floats threshold = Threshold(values, count, k, buckets);

  HWY_ALIGN float candidates[kMostCandidates + 2 * kMostLanes];
  HWY_ALIGN int32_t positions[kMostCandidates + 2 * kMostLanes];
  int64_t found = 0;
  ForEachVector(count, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
    const Floats v = LoadSomeOr(NAN, values + i, lanes);
    const auto reaches = hn::Ge(v, threshold);
    const int64_t next = std::min(found, kMostCandidates);
    hn::StoreU(hn::Compress(v, reaches), d, candidates + next);
    hn::StoreU(hn::Compress(hn::Iota(di, static_cast<int32_t>(i)),
                            hn::RebindMask(di, reaches)),
               di, positions + next);
    found += static_cast<int64_t>(hn::CountTrue(d, reaches));
  });
  if (found < k || found > kMostCandidates) return false;

  // Padding ranks last, so that whole vectors can be ranked and placed.
  const int64_t padded = RoundUp(found, LaneCount());
  hn::StoreU(hn::Set(d, -INFINITY), d, candidates + found);
  hn::StoreU(hn::Zero(di), di, positions + found);
  HWY_ALIGN int32_t ranks[kMostLanes];
  HWY_ALIGN int32_t sorted[kMostCandidates + 1];
  Ints rank_sum = hn::Zero(di);
  for (int64_t first = 0; first < padded; first += LaneCount()) {
    const auto real = hn::FirstN(di, found - first);
    const Ints rank =
        CountLarger(hn::Load(d, candidates + first), candidates, padded);
    rank_sum = hn::MaskedAddOr(rank_sum, real, rank_sum, rank);
    hn::Store(hn::IfThenElse(real, rank, hn::Set(di, kMostCandidates)), di,
              ranks);
    for (int64_t lane = 0; lane < LaneCount(); ++lane)
      sorted[ranks[lane]] = positions[first + lane];
  }
  // Equal values share a rank, which lowers the sum.
  if (hn::ReduceSum(di, rank_sum) != found * (found - 1) / 2) return false;
  ForEachVector(k, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
    StoreSome(hn::Load(di, sorted + i), di, indices + i, lanes);
  });
  return true;
}

void TopK(const float* values, int64_t count, int32_t* indices, int64_t k) {
  if (k > 0 && !TopKByThreshold(values, count, indices, k))
    TopKByHeap(values, count, indices, k);
}

// The sum of the best `top` values. NaN if there is one among them all.
HWY_INLINE float GroupScore(const float* values, int64_t count, int64_t top) {
  const FloatTag d;
  if (top > 2) {
    int32_t best[kMostGroups];
    TopK(values, count, best, top);
    float sum = 0;
    for (int64_t i = 0; i < top; ++i) sum += values[best[i]];
    return sum;
  }
  Floats first = hn::Set(d, -INFINITY);
  Floats second = first;
  auto has_nan = hn::MaskFalse(d);
  ForEachVector(count, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
    const Floats v = LoadSomeOr(-INFINITY, values + i, lanes);
    second = hn::Max(second, hn::Min(first, v));
    first = hn::Max(first, v);
    has_nan = hn::Or(has_nan, hn::IsNaN(v));
  });
  if (!hn::AllFalse(d, has_nan)) return NAN;
  const Floats best = hn::MaxOfLanes(d, first);
  if (top == 1) return hn::GetLane(best);
  const auto winner = hn::SetOnlyFirst(hn::Eq(first, best));
  return hn::GetLane(best) +
         hn::ReduceMax(d, hn::IfThenElse(winner, second, first));
}

void MaskGroups(float* scores, int64_t size, int64_t groups, int64_t kept,
                int64_t top) {
  const FloatTag d;
  float group_scores[kMostGroups];
  for (int64_t group = 0; group < groups; ++group) {
    group_scores[group] = GroupScore(scores + group * size, size, top);
  }
  int32_t order[kMostGroups];
  TopK(group_scores, groups, order, groups);
  for (int64_t place = kept; place < groups; ++place) {
    float* dropped = scores + order[place] * size;
    ForEachVector(size, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
      StoreSome(hn::Set(d, -INFINITY), d, dropped + i, lanes);
    });
  }
}

}  // namespace
}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe {

HWY_EXPORT(TopK);
HWY_EXPORT(MaskGroups);

std::span<int32_t> TopK(std::span<const float> values,
                        std::span<int32_t> indices) {
  indices = indices.first(std::min(values.size(), indices.size()));
  HWY_DYNAMIC_DISPATCH(TopK)(values.data(), std::ssize(values), indices.data(),
                             std::ssize(indices));
  return indices;
}

void MaskGroups(std::span<float> scores, int64_t groups, int64_t kept,
                int64_t top) {
  if (groups <= 1 || kept <= 0 || kept >= groups) return;
  const int64_t size = std::ssize(scores) / groups;
  HWY_DYNAMIC_DISPATCH(MaskGroups)(scores.data(), size, groups, kept,
                                   std::min(top, size));
}

}  // namespace moe
#endif  // HWY_ONCE
