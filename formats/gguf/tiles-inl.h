// The arithmetic that all of ggml's types share. The codes of a group are
// multiplied as bytes, and their sum is scaled and added to a float total.
// Inputs are rounded as ggml rounds them: with a scale for each of its blocks.

#if defined(FORMATS_GGUF_TILES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FORMATS_GGUF_TILES_INL_H_
#undef FORMATS_GGUF_TILES_INL_H_
#else
#define FORMATS_GGUF_TILES_INL_H_
#endif

#include <algorithm>
#include <bit>
#include <cstdint>

#include "moe/kernels/groups-inl.h"
#include "moe/simd/quantize.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {

// The weights of a row that are decoded and multiplied at once.
inline constexpr int64_t kSpan = 256;

// What a group's sum is multiplied by, besides the weights' own scale.
enum class Scaling : uint8_t {
  kSpanInputs,          // One scale for the inputs of a span.
  kSpanInputsWithMins,  // The same, and a term for the sum of the inputs.
  kGroupInputs,         // A scale for the inputs of each group.
};

// A span's notes are its scale and then, for each group, the start of its sum
// and the scale or the sum of its inputs.
constexpr int64_t SpanNotes(int steps) { return 1 + 2 * (kSpan / 4 / steps); }

HWY_INLINE Floats BroadcastFloat(const uint32_t* word) {
  return hn::BitCast(FloatTag(), Broadcast(word));
}

// With `kBySigns`, the weights are signed bytes, too large for sums of 16 bits.
template <Instruction kOn, int kStepsInGroup, Scaling kScaling, bool kBySigns>
struct Arithmetic {
  static constexpr int kSteps = kStepsInGroup;
  static constexpr bool kHasMins = kScaling == Scaling::kSpanInputsWithMins;

  static HWY_INLINE Ints Start(const uint32_t* notes) {
    return hn::BitCast(IntTag(), Broadcast(notes));
  }

  static HWY_INLINE Ints Step(Words weights, Words input, Ints sum) {
    if constexpr (kBySigns) {
      const auto values = hn::BitCast(Int8Tag(), weights);
      const Shorts pairs = hn::SatWidenMulPairwiseAdd(
          Int16Tag(), AsBytes(hn::Abs(values)),
          hn::IfNegativeThenNegOrUndefIfZero(values,
                                             hn::BitCast(Int8Tag(), input)));
      return InOrder(hn::Add(sum, WholeSum<kOn>(hn::BitCast(IntTag(), pairs))));
    } else {
      return MultiplyAdd<kOn>(weights, input, sum);
    }
  }

  static HWY_INLINE Floats Add(Ints sum, Floats scale, Floats addend,
                               const uint32_t* notes, Floats total) {
    Floats part =
        hn::ConvertTo(FloatTag(), kBySigns ? sum : WholeSum<kOn>(sum));
    if (kScaling == Scaling::kGroupInputs)
      part = hn::Mul(part, BroadcastFloat(notes + 1));
    if (kHasMins) total = hn::MulAdd(addend, BroadcastFloat(notes + 1), total);
    return hn::MulAdd(part, scale, total);
  }
};

// The end of a span, whose notes start at `notes`.
HWY_INLINE void StoreTotal(Floats total, const uint32_t* notes, bool accumulate,
                           float* sums) {
  const FloatTag d;
  const Floats before = accumulate ? hn::LoadU(d, sums) : hn::Zero(d);
  hn::StoreU(hn::MulAdd(total, BroadcastFloat(notes), before), d, sums);
}

// The scale that takes the largest of `count` values to 127.
HWY_INLINE float InputScale(const float* values, int64_t count) {
  const IntTag di;
  // As integers, magnitudes keep their order and NaN is the largest.
  Ints largest = hn::Zero(di);
  for (int64_t i = 0; i < count; i += LaneCount()) {
    largest = hn::Max(
        largest, hn::BitCast(di, hn::Abs(hn::Load(FloatTag(), values + i))));
  }
  return std::bit_cast<float>(hn::ReduceMax(di, largest)) / 127;
}

// For weights that are multiplied with `kOffset` added.
template <Instruction kOn, int kSteps, bool kByGroup, int kOffset>
void QuantizeSpans(const float* values, int64_t count, uint32_t* codes,
                   uint32_t* notes) {
  constexpr int64_t kGroup = int64_t{4} * kSteps;
  float factor = 0;
  for (int64_t first = 0; first < count; first += kGroup) {
    if (first % kSpan == 0) {
      const float scale = kByGroup ? 1 : InputScale(values + first, kSpan);
      factor = Reciprocal(scale);
      *notes++ = std::bit_cast<uint32_t>(scale);
    }
    const float scale = kByGroup ? InputScale(values + first, kGroup) : 0;
    if (kByGroup) factor = Reciprocal(scale);
    auto sum = hn::Zero(StepIntTag());
    for (int64_t i = first; i < first + kGroup; i += 16) {
      hn::StoreU(RoundFourSteps(
                     values + i, factor,
                     [&](int /*step*/, auto integers)
                         MOE_VECTOR_LAMBDA { sum = hn::Add(sum, integers); }),
                 StepByteTag(), reinterpret_cast<int8_t*>(codes) + i);
    }
    sum = hn::Add(sum, hn::Reverse2(StepIntTag(), sum));
    const int32_t low = hn::GetLane(sum);
    const int32_t high = hn::ExtractLane(sum, 2);
    *notes++ = StartingNote<kOn>(kOffset, low, high);
    *notes++ = std::bit_cast<uint32_t>(
        kByGroup ? scale : static_cast<float>(low + high));
  }
}

// A decoded span of a strip, in scratch memory. Each group is a line for each
// step, then one of scales and one of addends.
constexpr int64_t LinesInGroup(int steps) { return steps + 2; }

// Half the registers hold sums, and half their totals.
inline constexpr int kSpanTileRows = 3;

// Multiplies rows `first` to `first + kRows` by the decoded `product.weights`.
template <typename Math, int kRows>
HWY_INLINE void MultiplySpanTile(const BlockProduct& product, int64_t first,
                                 Prefetcher& prefetcher) {
  constexpr int kSteps = Math::kSteps;
  const FloatTag df;
  const uint32_t* rows[kRows];
  HWY_UNROLL(4)
  for (int row = 0; row < kRows; ++row) rows[row] = product.inputs[first + row];
  WithTile<kRows, kTileVectors>(
      hn::Zero(df), [&](const auto& for_each_total) MOE_VECTOR_LAMBDA {
        const uint32_t* lines = product.weights;
        const auto line = [&](int index, int vector) MOE_VECTOR_LAMBDA {
          return hn::Load(WordTag(),
                          lines + index * StripWidth() + vector * LaneCount());
        };
        int64_t note = product.notes + 1;
        for (int64_t word = product.word, end = word + product.steps;
             word < end; word += kSteps, note += 2,
                     lines += LinesInGroup(kSteps) * StripWidth()) {
          prefetcher.Tick();
          WithTile<kRows, kTileVectors>(
              hn::Zero(IntTag()), [&](const auto& for_each) MOE_VECTOR_LAMBDA {
                for_each([&](int row, int /*vector*/, Ints& sum)
                             MOE_VECTOR_LAMBDA {
                               sum = Math::Start(rows[row] + note);
                             });
                HWY_UNROLL(8)
                for (int step = 0; step < kSteps; ++step) {
                  for_each([&](int row, int vector,
                               Ints& sum) MOE_VECTOR_LAMBDA {
                    sum = Math::Step(line(step, vector),
                                     Broadcast(rows[row] + word + step), sum);
                  });
                }
                for_each([&](int row, int vector, Ints& sum) MOE_VECTOR_LAMBDA {
                  for_each_total([&](int same_row, int same_vector,
                                     Floats& total) MOE_VECTOR_LAMBDA {
                    if (same_row != row || same_vector != vector) return;
                    total =
                        Math::Add(sum, hn::BitCast(df, line(kSteps, vector)),
                                  hn::BitCast(df, line(kSteps + 1, vector)),
                                  rows[row] + note, total);
                  });
                });
              });
        }
        const int64_t notes = product.notes;
        const bool accumulate = product.accumulate;
        float* sums[kRows];
        HWY_UNROLL(4)
        for (int row = 0; row < kRows; ++row)
          sums[row] = product.sums[first + row] + product.column;
        for_each_total([&](int row, int vector, Floats& total)
                           MOE_VECTOR_LAMBDA {
                             StoreTotal(total, rows[row] + notes, accumulate,
                                        sums[row] + vector * LaneCount());
                           });
      });
}

template <typename Math>
HWY_NOINLINE void MultiplySpan(const BlockProduct& product, int64_t first,
                               int64_t end) {
  Prefetcher prefetcher = *product.prefetcher;
  for (; first < end; first += kSpanTileRows) {
    WithRowCount<1, kSpanTileRows>(
        end - first, [&](auto rows) MOE_VECTOR_LAMBDA {
          MultiplySpanTile<Math, rows>(product, first, prefetcher);
        });
  }
  *product.prefetcher = prefetcher;
}

// What differs between the formats. Each function takes span `span` of a block,
// which has `product.steps`, for the strip from `product.column`.
struct SpanFunctions {
  int steps;  // In a group.
  void (*decode)(const StoredBlock& block, int64_t span,
                 const BlockProduct& product, uint32_t* lines);
  void (*multiply)(const BlockProduct& product, int64_t first, int64_t end);

  int offset;  // What `decode` adds to the codes.
};

HWY_NOINLINE inline void DecodeAndMultiplySpans(const SpanFunctions& functions,
                                                const StoredBlock& block,
                                                const BlockProduct& whole,
                                                uint32_t* scratch) {
  constexpr int64_t kSpanSteps = kSpan / 4;
  constexpr int64_t kObservedRows = int64_t{2} * kSpanTileRows;
  // Decoding ticks once for each vector of a group.
  const int64_t ticks = kTileVectors + CeilDiv(whole.rows, kSpanTileRows);
  whole.prefetcher->Pace(whole.prefetch_bytes,
                         kPanel / StripWidth() * ticks *
                             (whole.steps >> (functions.steps / 4 + 1)));
  BlockProduct product = whole;
  product.weights = scratch;
  for (; product.column < kPanel; product.column += StripWidth()) {
    for (int64_t span = 0; span * kSpanSteps < whole.steps; ++span) {
      const int64_t left = whole.steps - span * kSpanSteps;
      product.word = whole.word + span * kSpanSteps;
      product.steps = std::min(left, kSpanSteps);
      product.notes = whole.notes + span * SpanNotes(functions.steps);
      product.accumulate = whole.accumulate || span > 0;
      functions.decode(block, span, product, scratch);
      if (whole.observer == nullptr || left > kSpanSteps ||
          product.column + StripWidth() < kPanel) {
        functions.multiply(product, 0, whole.rows);
        continue;
      }
      for (int64_t first = 0; first < whole.rows; first += kObservedRows) {
        const int64_t count = std::min(kObservedRows, whole.rows - first);
        Observed(whole.observer, first, count,
                 [&] { functions.multiply(product, first, first + count); });
      }
    }
  }
}

HWY_NOINLINE inline void ExpandSpans(const SpanFunctions& functions,
                                     const StoredBlock& block,
                                     const Expansion& to) {
  const FloatTag df;
  constexpr int64_t kMostLines = kSpan / 16 * LinesInGroup(4);
  HWY_ALIGN uint32_t lines[kMostLines * kTileVectors * kMostLanes];
  Prefetcher idle;
  BlockProduct product = {.prefetcher = &idle};
  for (; product.column < kPanel; product.column += StripWidth()) {
    for (int64_t weight = to.first; weight < to.end; ++weight) {
      const int64_t span = weight / kSpan;
      if (weight == to.first || weight % kSpan == 0) {
        product.steps = std::min(to.end - span * kSpan, kSpan) / 4;
        functions.decode(block, span, product, lines);
      }
      const int64_t step = weight % kSpan / 4;
      const uint32_t* group = lines + step / functions.steps *
                                          LinesInGroup(functions.steps) *
                                          StripWidth();
      for (int64_t lane = 0; lane < StripWidth(); lane += LaneCount()) {
        const auto line = [&](int64_t index) MOE_VECTOR_LAMBDA {
          return hn::Load(WordTag(), group + index * StripWidth() + lane);
        };
        const Bytes codes = hn::Sub(AsBytes(line(step % functions.steps)),
                                    Byte(functions.offset));
        StoreFloats(
            hn::MulAdd(
                hn::ConvertTo(df, SignedByte(AsWords(codes), weight % 4)),
                hn::BitCast(df, line(functions.steps)),
                hn::BitCast(df, line(functions.steps + 1))),
            to.lines.type, to.lines.data,
            (weight - to.first) * kPanel + product.column + lane, LaneCount());
      }
    }
  }
}

}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // FORMATS_GGUF_TILES_INL_H_
