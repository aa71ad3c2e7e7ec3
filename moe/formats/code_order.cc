#include "moe/formats/code_order.h"

#include <cstdint>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "moe/formats/code_order.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "moe/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

// `order` is a copy, which the stores cannot alias.
void Reorder(CodeOrder order, const uint32_t* from, int64_t runs, int64_t count,
             uint32_t* to, int64_t stride) {
  const WordTag d;
  const auto swap = [&](BitSwap bits, Words word) MOE_VECTOR_LAMBDA {
    const Words differing =
        hn::And(hn::Xor(word, hn::ShiftRightSame(word, bits.distance)),
                hn::Set(d, bits.mask));
    return hn::Xor3(word, differing,
                    hn::ShiftLeftSame(differing, bits.distance));
  };
  const auto reordered = [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
    const Words word = LoadSome(d, from + i, lanes);
    return swap(order.swaps[2],
                swap(order.swaps[1], swap(order.swaps[0], word)));
  };
  // Groups of 32 nibbles are common, and would leave most of a vector idle.
  constexpr int64_t kShortRun = 4;
  if (count == kShortRun) {
    ForEachVector(
        runs * count, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
          HWY_ALIGN uint32_t words[kMostLanes];
          hn::Store(reordered(i, lanes), d, words);
          for (int64_t lane = 0; lane < lanes; lane += kShortRun, to += stride)
            hwy::CopyBytes<kShortRun * sizeof(uint32_t)>(words + lane, to);
        });
    return;
  }
  for (; runs > 0; --runs, from += count, to += stride) {
    ForEachVector(count, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
      StoreSome(reordered(i, lanes), d, to + i, lanes);
    });
  }
}

}  // namespace
}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe {

HWY_EXPORT(Reorder);

void CodeOrder::FromPublished(const void* from, int64_t runs, int64_t count,
                              uint32_t* to, int64_t stride) const {
  HWY_DYNAMIC_DISPATCH(Reorder)(*this, static_cast<const uint32_t*>(from), runs,
                                count, to, stride);
}

}  // namespace moe
#endif  // HWY_ONCE
