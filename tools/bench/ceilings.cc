#include "tools/bench/ceilings.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <optional>

#include "moe/kernels/cpu.h"
#include "moe/kernels/product.h"
#include "tools/bench/stopwatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tools/bench/ceilings.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "moe/kernels/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

constexpr int64_t kRounds = 1 << 15;

// Twelve independent sums cover the latency of two instructions a cycle.
// Returns the operations done.
template <Instruction kInstruction>
int64_t Saturate() {
  using Sum = hn::Vec<SumTag<kInstruction>>;
  constexpr int kSums = 12;
  const auto unknown = [](auto d) MOE_VECTOR_LAMBDA {
    static volatile int zero = 0;
    return hn::BitCast(d, hn::Set(IntTag(), zero));
  };
  const SumTag<kInstruction> d;
  const Words input = unknown(WordTag());
  WithVectors<kSums>(hn::Zero(d), [&](const auto& for_each) MOE_VECTOR_LAMBDA {
    for_each([&](int /*index*/, Sum& sum)
                 MOE_VECTOR_LAMBDA { sum = unknown(d); });
    for (int64_t round = 0; round < kRounds; ++round) {
      for_each([&](int /*index*/, Sum& sum) MOE_VECTOR_LAMBDA {
        if constexpr (kInstruction == Instruction::kBytePairs) {
          // The multiplies alone: no kernel can do more.
          sum = hn::BitCast(d, hn::SatWidenMulPairwiseAdd(
                                   Int16Tag(), hn::BitCast(ByteTag(), sum),
                                   hn::BitCast(Int8Tag(), input)));
        } else if constexpr (kInstruction == Instruction::kWidenedBytes) {
          // Its products must not be hoisted out of the loop.
          sum = MultiplyAdd<kInstruction>(hn::BitCast(WordTag(), sum), input,
                                          sum);
        } else {
          sum = MultiplyAdd<kInstruction>(input, input, sum);
        }
      });
    }
    for_each([&](int /*index*/, Sum& sum)
                 MOE_VECTOR_LAMBDA { hwy::PreventElision(hn::GetLane(sum)); });
  });
  return kRounds * kSums * LaneCount() * ValuesPerWord(kInstruction) *
         (kInstruction == Instruction::kByteMatrix ? 4 : 2);
}

// With the CPU's fastest instruction for operands as wide as those of `like`.
int64_t RunPeak(Instruction like) {
  int64_t (*fastest)() = nullptr;
  ForEachInstruction([&](auto instruction) {
    if (ValuesPerWord(instruction) <= ValuesPerWord(like) &&
        CanUse(FeaturesFor(instruction))) {
      fastest = Saturate<instruction>;
    }
  });
  return fastest();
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

}  // namespace
}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe {

HWY_EXPORT(RunPeak);
HWY_EXPORT(ReadMemory);

namespace bench {
namespace {

constexpr int64_t kSlices = 8;
constexpr int64_t kTaskBytes = 2 << 20;

Instruction InstructionFor(const Format& format) {
  const std::optional<Kernel> kernel = Kernel::For(format);
  return kernel ? kernel->instruction : FloatTilesFor(format).instruction();
}

}  // namespace

HostCeilings::HostCeilings(Context& context, const Format& format)
    : context_(context),
      instruction_(InstructionFor(format)),
      memory_(kBeyondCaches) {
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
    const int64_t done = HWY_DYNAMIC_DISPATCH(RunPeak)(instruction_);
    if (task == 0) operations = done;
  });
  return static_cast<double>(operations * tasks) / stopwatch.Seconds();
}

}  // namespace bench

}  // namespace moe
#endif  // HWY_ONCE
