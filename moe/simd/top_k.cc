#include "moe/simd/top_k.h"

#include <algorithm>
#include <bit>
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

// Whether one instruction moves the chosen lanes together.
constexpr bool kCompressesFast =
    HWY_TARGET_IS_SVE || (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3);

// Rows that go through each stage together.
constexpr int64_t kRowsAtOnce = 8;

// For each lane, how many of `others` are larger. `count` is whole vectors.
HWY_INLINE Ints CountLarger(Floats values, const float* others, int64_t count) {
  const IntTag di;
  const auto tally = [&](Ints sum, float other) MOE_VECTOR_LAMBDA {
    const auto larger =
        hn::RebindMask(di, hn::Lt(values, hn::Set(FloatTag(), other)));
    return hn::MaskedAddOr(sum, larger, sum, hn::Set(di, 1));
  };
  Ints even = hn::Zero(di);
  Ints odd = hn::Zero(di);
  for (const float* end = others + count; others < end; others += LaneCount()) {
    const int64_t lanes = LaneCount();
    HWY_UNROLL(8)
    for (int64_t j = 0; j < lanes; j += 2) {
      even = tally(even, others[j]);
      odd = tally(odd, others[j + 1]);
    }
  }
  return hn::Add(even, odd);
}

// The usual case for one row, in stages with no branch that depends on the
// values. It gives up on NaN, on ties near the top and on too many candidates.
class RowSelection {
 public:
  // Deals the values into `buckets`, and keeps the largest in each.
  HWY_INLINE void FindMaxima(const float* values, int64_t count,
                             int64_t buckets) {
    const FloatTag d;
    Floats sum = hn::Zero(d);  // Max may drop a NaN.
    for (int64_t bucket = 0; bucket < buckets; bucket += LaneCount()) {
      Floats largest = hn::Set(d, -INFINITY);
      const auto take = [&](Floats v) MOE_VECTOR_LAMBDA {
        largest = hn::Max(largest, v);
        sum = hn::Add(sum, v);
      };
      int64_t i = bucket;
      for (; i + LaneCount() <= count; i += buckets)
        take(hn::LoadU(d, values + i));
      if (i < count) take(LoadSomeOr(-INFINITY, values + i, count - i));
      hn::Store(largest, d, candidates_ + bucket);
    }
    usable_ = hn::AllFalse(d, hn::IsNaN(sum));
  }

  // At least k values reach the k-th largest maximum, and seldom many more.
  HWY_INLINE void FindThreshold(int64_t k, int64_t buckets) {
    const FloatTag d;
    Floats threshold = hn::Inf(d);
    for (int64_t bucket = 0; bucket < buckets; bucket += LaneCount()) {
      const Floats v = hn::Load(d, candidates_ + bucket);
      const auto in_top = hn::Lt(CountLarger(v, candidates_, buckets),
                                 hn::Set(IntTag(), static_cast<int32_t>(k)));
      threshold =
          hn::MaskedMinOr(threshold, hn::RebindMask(d, in_top), threshold, v);
    }
    threshold_ = hn::ReduceMin(d, threshold);
  }

  HWY_INLINE void FindCandidates(const float* values, int64_t count) {
    const size_t found = kCompressesFast ? CompressCandidates(values, count)
                                         : ListCandidates(values, count);
    usable_ = usable_ && found < kMostCandidates;
    found_ = usable_ ? static_cast<int64_t>(found) : 0;
    // Padding ranks last, so that whole vectors can be ranked and placed.
    hn::StoreU(hn::Set(FloatTag(), -INFINITY), FloatTag(),
               candidates_ + found_);
    hn::StoreU(hn::Zero(IntTag()), IntTag(), positions_ + found_);
  }

  // Gathers a bit for each of 32 values, and then reads off those that are set:
  // always four, which are nearly always enough, so that no branch is missed.
  HWY_INLINE size_t ListCandidates(const float* values, int64_t count) {
    constexpr int kBits = 32;
    constexpr int kAlways = 4;
    const FloatTag d;
    const Floats threshold = hn::Set(d, threshold_);
    size_t found = 0;
    for (int64_t first = 0; first < count && found < kMostCandidates - kBits;
         first += kBits) {
      uint64_t bits = 0;
      const auto take = [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
        uint8_t set[8] = {};
        hn::StoreMaskBits(
            d, hn::Ge(LoadSomeOr(NAN, values + first + i, lanes), threshold),
            set);
        bits |= uint64_t{set[0]} << i | uint64_t{set[1]} << (i + 8);
      };
      if (first + kBits <= count) {
        HWY_UNROLL(8)
        for (int64_t i = 0; i < kBits; i += LaneCount()) take(i, LaneCount());
      } else {
        ForEachVector(count - first, take);
      }
      const size_t end = found + std::popcount(bits);
      const auto place = [&] {
        const int64_t position = first + (std::countr_zero(bits) & (kBits - 1));
        positions_[found] = static_cast<int32_t>(position);
        candidates_[found++] = values[position];
        bits &= bits - 1;
      };
      HWY_UNROLL(4)
      for (int i = 0; i < kAlways; ++i) place();
      while (bits != 0) place();
      found = end;
    }
    return found < kMostCandidates - kBits ? found : kMostCandidates;
  }

  HWY_INLINE size_t CompressCandidates(const float* values, int64_t count) {
    const FloatTag d;
    const IntTag di;
    const Floats threshold = hn::Set(d, threshold_);
    Ints position = hn::Iota(di, 0);
    size_t found = 0;
    ForEachVector(count, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
      const Floats v = LoadSomeOr(NAN, values + i, lanes);
      const auto reaches = hn::Ge(v, threshold);
      const size_t next =
          found % kMostCandidates;  // More than fit is a failure anyway.
      hn::StoreU(hn::Compress(v, reaches), d, candidates_ + next);
      hn::StoreU(hn::Compress(position, hn::RebindMask(di, reaches)), di,
                 positions_ + next);
      found += hn::CountTrue(d, reaches);
      position =
          hn::Add(position, hn::Set(di, static_cast<int32_t>(LaneCount())));
    });
    return found;
  }

  HWY_INLINE void Rank() {
    const IntTag di;
    const int64_t padded = RoundUp(found_, LaneCount());
    Ints sum = hn::Zero(di);
    for (int64_t first = 0; first < padded; first += LaneCount()) {
      const Ints rank = CountLarger(hn::Load(FloatTag(), candidates_ + first),
                                    candidates_, padded);
      const auto real = hn::FirstN(di, found_ - first);
      sum = hn::MaskedAddOr(sum, real, sum, rank);
      hn::Store(hn::IfThenElse(real, rank, hn::Set(di, kMostCandidates)), di,
                ranks_ + first);
    }
    // Equal values share a rank, which lowers the sum.
    usable_ = usable_ && hn::ReduceSum(di, sum) == found_ * (found_ - 1) / 2;
  }

  HWY_INLINE void Sort() {
    for (int64_t first = 0; first < found_; first += LaneCount()) {
      const int64_t lanes = LaneCount();
      HWY_UNROLL(16)
      for (int64_t i = 0; i < lanes; ++i) {
        sorted_[ranks_[first + i]] = positions_[first + i];
      }
    }
  }

  HWY_INLINE bool Store(int32_t* indices, int64_t k) const {
    if (!usable_) return false;
    ForEachVector(k, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
      StoreSome(hn::Load(IntTag(), sorted_ + i), IntTag(), indices + i, lanes);
    });
    return true;
  }

 private:
  static constexpr int64_t kRoom = kMostCandidates + kMostLanes;

  HWY_ALIGN float candidates_[kRoom];  // At first, the buckets' maxima.
  HWY_ALIGN int32_t positions_[kRoom];
  HWY_ALIGN int32_t ranks_[kRoom];
  HWY_ALIGN int32_t sorted_[kRoom];
  float threshold_;
  int64_t found_;
  bool usable_;
};

void TopKOfRows(const float* values, int64_t stride, int64_t rows,
                int64_t count, int64_t k, int32_t* indices) {
  const int64_t buckets = RoundUp(std::min(2 * k, count), LaneCount());
  for (int64_t first = 0; first < rows; first += kRowsAtOnce) {
    RowSelection selections[kRowsAtOnce];
    const int64_t batch = std::min(kRowsAtOnce, rows - first);
    const int64_t fast = buckets <= kMostCandidates ? batch : 0;
    const auto row = [&](int64_t r) { return values + (first + r) * stride; };
    for (int64_t r = 0; r < fast; ++r)
      selections[r].FindMaxima(row(r), count, buckets);
    for (int64_t r = 0; r < fast; ++r) selections[r].FindThreshold(k, buckets);
    for (int64_t r = 0; r < fast; ++r)
      selections[r].FindCandidates(row(r), count);
    for (int64_t r = 0; r < fast; ++r) selections[r].Rank();
    for (int64_t r = 0; r < fast; ++r) selections[r].Sort();
    for (int64_t r = 0; r < batch; ++r) {
      int32_t* best = indices + (first + r) * k;
      if (r >= fast || !selections[r].Store(best, k))
        TopKByHeap(row(r), count, best, k);
    }
  }
}

// The sum of the best `top` values. NaN if there is one among them all.
HWY_INLINE float GroupScore(const float* values, int64_t count, int64_t top) {
  const FloatTag d;
  if (top > 2) {
    int32_t best[kMostGroups];
    TopKOfRows(values, 0, 1, count, top, best);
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

// The best two of kGroups groups of whole vectors, with the lanes shared evenly
// among the groups. Halving the lanes of two sets of groups at once does for
// all the groups what a reduction does for one. `sum` shows any NaN.
template <int kGroups>
HWY_INLINE void BestTwo(const float* values, int64_t size, Floats& first,
                        Floats& second, Floats& sum) {
  const FloatTag d;
  if constexpr (kGroups == 1) {
    Floats total = first = hn::LoadU(d, values);
    second = hn::Set(d, -INFINITY);
    for (int64_t i = LaneCount(); i < size; i += LaneCount()) {
      const Floats v = hn::LoadU(d, values + i);
      second = hn::Max(second, hn::Min(first, v));
      first = hn::Max(first, v);
      total = hn::Add(total, v);
    }
    sum = hn::Add(sum, total);
  } else {
    Floats upper_first = first, upper_second = second;
    BestTwo<kGroups / 2>(values, size, first, second, sum);
    BestTwo<kGroups / 2>(values + kGroups / 2 * size, size, upper_first,
                         upper_second, sum);
    const Floats even = hn::ConcatEven(d, upper_first, first);
    const Floats odd = hn::ConcatOdd(d, upper_first, first);
    second = hn::Max(hn::Min(even, odd),
                     hn::Max(hn::ConcatEven(d, upper_second, second),
                             hn::ConcatOdd(d, upper_second, second)));
    first = hn::Max(even, odd);
  }
}

HWY_INLINE void ScoreGroups(const float* row, int64_t groups, int64_t size,
                            int64_t top, float* scores) {
  int64_t group = 0;
#if !HWY_HAVE_SCALABLE
  const FloatTag d;
  for (; top <= 2 && size % LaneCount() == 0 && group + LaneCount() <= groups;
       group += LaneCount()) {
    Floats first = hn::Zero(d), second = first, sum = first;
    BestTwo<hn::MaxLanes(d)>(row + group * size, size, first, second, sum);
    if (!hn::AllFalse(d, hn::IsNaN(sum))) break;
    hn::Store(top == 1 ? first : hn::Add(first, second), d, scores + group);
  }
#endif
  for (; group < groups; ++group)
    scores[group] = GroupScore(row + group * size, size, std::min(top, size));
}

// Lists the groups that are not among the best `kept`, in any order.
HWY_INLINE void FindLosers(const float* scores, int64_t groups, int64_t kept,
                           int32_t* losers) {
  const IntTag di;
  if (groups <= LaneCount()) {
    const Floats v = hn::LoadU(FloatTag(), scores);
    const auto real = hn::FirstN(di, groups);
    const auto lost =
        hn::And(real, hn::Ge(CountLarger(v, scores, LaneCount()),
                             hn::Set(di, static_cast<int32_t>(kept))));
    hn::StoreU(hn::Compress(hn::Iota(di, 0), lost), di, losers);
    // Ties and NaN leave too few.
    if (static_cast<int64_t>(hn::CountTrue(di, lost)) == groups - kept) return;
  }
  TopKOfRows(scores, 0, 1, groups, groups, losers);
  std::copy(losers + kept, losers + groups, losers);
}

void MaskGroupsOfRows(const Tensor& scores, int64_t groups, int64_t kept,
                      int64_t top) {
  const FloatTag d;
  const int64_t size = scores.cols / groups;
  const int64_t stride = RoundUp(groups, kMostLanes);
  const int64_t rows_at_once = kMostGroups / stride;
  for (int64_t first = 0; first < scores.rows; first += rows_at_once) {
    const int64_t rows = std::min(rows_at_once, scores.rows - first);
    HWY_ALIGN float group_scores[kMostGroups];
    HWY_ALIGN int32_t losers[kMostGroups];
    for (int64_t r = 0; r < rows; ++r) {
      hn::Store(hn::Set(d, -INFINITY), d, group_scores + r * stride);
      ScoreGroups(scores.Row(first + r), groups, size, top,
                  group_scores + r * stride);
    }
    for (int64_t r = 0; r < rows; ++r)
      FindLosers(group_scores + r * stride, groups, kept, losers + r * stride);
    for (int64_t r = 0; r < rows; ++r) {
      float* row = scores.Row(first + r);
      for (const int32_t loser :
           std::span(losers + r * stride, groups - kept)) {
        ForEachVector(size, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
          StoreSome(hn::Set(d, -INFINITY), d, row + loser * size + i, lanes);
        });
      }
    }
  }
}

}  // namespace
}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe {

HWY_EXPORT(TopKOfRows);
HWY_EXPORT(MaskGroupsOfRows);

void TopKOfRows(ConstTensor values, int64_t k, int32_t* indices) {
  if (k == 0) return;
  HWY_DYNAMIC_DISPATCH(TopKOfRows)(values.Row(0), values.stride, values.rows,
                                   values.cols, k, indices);
}

void MaskGroupsOfRows(Tensor scores, int64_t groups, int64_t kept,
                      int64_t top) {
  if (groups <= 1 || kept <= 0 || kept >= groups) return;
  HWY_DYNAMIC_DISPATCH(MaskGroupsOfRows)(scores, groups, kept, top);
}

std::span<int32_t> TopK(std::span<const float> values,
                        std::span<int32_t> indices) {
  indices = indices.first(std::min(values.size(), indices.size()));
  TopKOfRows({values.data(), 1, std::ssize(values)}, std::ssize(indices),
             indices.data());
  return indices;
}

void MaskGroups(std::span<float> scores, int64_t groups, int64_t kept,
                int64_t top) {
  MaskGroupsOfRows({scores.data(), 1, std::ssize(scores)}, groups, kept, top);
}

}  // namespace moe
#endif  // HWY_ONCE
