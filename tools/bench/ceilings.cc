#include "tools/bench/ceilings.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "tools/bench/stopwatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tools/bench/ceilings.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "moe/simd/instructions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

constexpr int64_t kRounds = 1 << 15;

// Twelve independent sums cover the latency of two instructions a cycle.
// Returns the operations done.
template <Arithmetic kArithmetic>
int64_t Saturate(int64_t values_per_word) {
  using Sum = hn::Vec<SumTag<kArithmetic>>;
  const auto unknown = [](auto d) MOE_VECTOR_LAMBDA {
    static volatile int zero = 0;
    return hn::BitCast(d, hn::Set(IntTag(), zero));
  };
  const SumTag<kArithmetic> d;
  const Words input = unknown(WordTag());
  Sum s0 = unknown(d), s1 = unknown(d), s2 = unknown(d), s3 = unknown(d),
      s4 = unknown(d), s5 = unknown(d);
  Sum s6 = unknown(d), s7 = unknown(d), s8 = unknown(d), s9 = unknown(d),
      s10 = unknown(d), s11 = unknown(d);
  const auto for_each = [&](const auto& body) MOE_VECTOR_LAMBDA {
    const auto each = [&](auto&... sums)
                          MOE_VECTOR_LAMBDA { (body(sums), ...); };
    each(s0, s1, s2, s3, s4, s5, s6, s7, s8, s9, s10, s11);
  };
  for (int64_t round = 0; round < kRounds; ++round) {
    for_each([&](Sum& sum) MOE_VECTOR_LAMBDA {
      // The 16-bit product is an instruction of its own, which must not be
      // hoisted.
      const Words weights = kArithmetic == Arithmetic::kInt16
                                ? hn::BitCast(WordTag(), sum)
                                : input;
      sum = MultiplyAdd<kArithmetic>(weights, input, sum);
    });
  }
  for_each([&](Sum& sum)
               MOE_VECTOR_LAMBDA { hwy::PreventElision(hn::GetLane(sum)); });
  return kRounds * 12 * LaneCount() * values_per_word * 2;
}

int64_t RunPeak(Format::Type type) {
  const Arithmetic arithmetic = ArithmeticFor({type}, kHasBf16Dot, kHasInt8Dot);
  const int64_t values = ValuesPerWord(arithmetic);
  if (arithmetic == Arithmetic::kBF16)
    return Saturate<Arithmetic::kBF16>(values);
  if (arithmetic == Arithmetic::kInt8)
    return Saturate<Arithmetic::kInt8>(values);
  if (arithmetic == Arithmetic::kInt16)
    return Saturate<Arithmetic::kInt16>(values);
  return Saturate<Arithmetic::kF32>(values);
}

void ReadMemory(const uint32_t* words, int64_t count, int64_t streams,
                int64_t prefetch_distance) {
  constexpr int64_t kLineWords = 16;
  constexpr int64_t kRunWords = 4 * kLineWords;
  const WordTag d;
  const int64_t length = count / streams;
  Words seen = hn::Zero(d);
  for (int64_t offset = 0; offset < length; offset += kRunWords) {
    for (const uint32_t* run = words + offset; run < words + count;
         run += length) {
      for (int64_t i = 0; prefetch_distance > 0 && i < kRunWords;
           i += kLineWords) {
        __builtin_prefetch(run + i + prefetch_distance / 4);
      }
      for (int64_t i = 0; i < kRunWords; i += 2 * LaneCount()) {
        seen = hn::Or3(seen, hn::Load(d, run + i),
                       hn::Load(d, run + i + LaneCount()));
      }
    }
  }
  hwy::PreventElision(hn::GetLane(seen));
}

const char* TargetName() { return hwy::TargetName(HWY_TARGET); }

}  // namespace
}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe {

HWY_EXPORT(RunPeak);
HWY_EXPORT(ReadMemory);
HWY_EXPORT(TargetName);

namespace bench {
namespace {

constexpr int64_t kSlices = 8;
constexpr int64_t kTaskBytes = 2 << 20;

}  // namespace

HostCeilings::HostCeilings(Context& context, const Format& format)
    : context_(context), format_(format), memory_(kBeyondCaches) {
  context_.executor().Run(
      kBeyondCaches / kTaskBytes, [&](int64_t task, int /*worker*/) {
        std::memset(memory_.As<char>() + task * kTaskBytes, 1, kTaskBytes);
      });
}

// Which way of reading is fastest depends on the CPU and on its page tables.
double HostCeilings::SampleBandwidth() {
  return std::max(
      {Sample({1, 0}), Sample({1, 4096}), Sample({4, 0}), Sample({4, 2048})});
}

double HostCeilings::Sample(Reader reader) {
  constexpr int64_t kSliceBytes = kBeyondCaches / kSlices;
  const uint32_t* slice =
      memory_.As<uint32_t>() + next_slice_++ % kSlices * kSliceBytes / 4;
  const Stopwatch stopwatch;
  context_.executor().Run(
      kSliceBytes / kTaskBytes, [&](int64_t task, int /*worker*/) {
        HWY_DYNAMIC_DISPATCH(ReadMemory)(slice + task * kTaskBytes / 4,
                                         kTaskBytes / 4, reader.streams,
                                         reader.prefetch_distance);
      });
  return kSliceBytes / stopwatch.Seconds();
}

double HostCeilings::SamplePeak() {
  const int64_t tasks = int64_t{64} * context_.workers();
  int64_t operations = 0;
  const Stopwatch stopwatch;
  context_.executor().Run(tasks, [&](int64_t task, int /*worker*/) {
    const int64_t done = HWY_DYNAMIC_DISPATCH(RunPeak)(format_.type);
    if (task == 0) operations = done;
  });
  return static_cast<double>(operations * tasks) / stopwatch.Seconds();
}

const char* SimdTarget() { return HWY_DYNAMIC_DISPATCH(TargetName)(); }

}  // namespace bench

}  // namespace moe
#endif  // HWY_ONCE
