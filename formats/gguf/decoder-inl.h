// Makes a kernel from a Scheme. A block lies vector by vector, so that one row
// of inputs reads it in order, and decodes it in registers.

#if defined(FORMATS_GGUF_DECODER_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FORMATS_GGUF_DECODER_INL_H_
#undef FORMATS_GGUF_DECODER_INL_H_
#else
#define FORMATS_GGUF_DECODER_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstdint>

#include "formats/gguf/scheme.h"
#include "formats/gguf/tiles-inl.h"
#include "moe/formats/codebooks.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {

template <int kCount>
constexpr std::array<gguf::Number, kCount> ListNumbers(
    gguf::Number (*number)(int), int spacing) {
  std::array<gguf::Number, kCount> numbers = {};
  for (int i = 0; number != nullptr && i < kCount; ++i)
    numbers[i] = number(i * spacing);
  return numbers;
}

template <const gguf::Scheme& kScheme, Instruction kOn>
class SchemeDecoder {
 public:
  static Kernel MakeKernel() {
    return {.instruction = kOn,
            .line = LaneCount(),
            .quantizer = {QuantizeSpans<kOn, kSteps, kByGroup, kOffset>,
                          kType.geometry().block_weights / kSpan *
                              SpanNotes(kSteps)},
            .multiply = Multiply,
            .most_streamed_rows = 1,
            .streaming_lead = kStreamingLead,
            .expand = Expand};
  }

 private:
  static constexpr GgmlType kType = kScheme.type;
  static constexpr int kSteps = kScheme.group / 4;
  // Of one of ggml's blocks.
  static constexpr int kGroups = kType.weights / kScheme.group;
  static constexpr int kBlockSteps = kGroups * kSteps;
  static constexpr auto kCodes = ListNumbers<kBlockSteps>(kScheme.code, 4);
  static constexpr auto kScales = ListNumbers<kGroups>(kScheme.scale, 1);
  static constexpr auto kMins = ListNumbers<kGroups>(kScheme.min, 1);

  static constexpr bool kByGroup = kGroups == 1;
  static constexpr bool kHasMins = kMins[0].bits() > 0;
  static constexpr bool kHasTable = kScheme.table != nullptr;
  // How far below zero the codes reach. Five bits and a min are centred too,
  // or their sums would not fit in 16 bits.
  static constexpr int kDepth =
      kHasTable ? -*std::min_element(kScheme.table, kScheme.table + 16)
      : kHasMins && kCodes[0].bits() == 5 ? 16
                                          : kCodes[0].zero;
  static constexpr bool kLarge = kDepth > 32;
  static constexpr bool kBySigns = kLarge && kOn == Instruction::kBytePairs;
  // What is added to the codes to make the bytes that are multiplied.
  static constexpr int kOffset = !kLarge                      ? kDepth
                                 : kBySigns || kSignedWeights ? 0
                                                              : kInt8Offset;
  alignas(16) static constexpr auto kTable = ByteTable<16>([](int code) {
    return kHasTable ? kScheme.table[code] + kOffset : 0;
  });

  using Math = Arithmetic<kOn, kSteps,
                          kByGroup   ? Scaling::kGroupInputs
                          : kHasMins ? Scaling::kSpanInputsWithMins
                                     : Scaling::kSpanInputs,
                          kBySigns>;

  // Number `index` of ggml's blocks, for a vector of rows.
  SchemeDecoder(Block parts, uint64_t index) : parts_(parts), index_(index) {}

  // The words that hold a byte of ggml's block, shifted to bring its bit
  // `from` to bit `to`.
  HWY_INLINE Words Shifted(int byte, int from, int to) const {
    const bool in_header = kType.header.Holds(byte);
    const bool in_side = kType.side.Holds(byte);
    const ByteRun run =
        in_header ? kType.header : (in_side ? kType.side : kType.codes);
    const uint32_t* part =
        in_header ? parts_.header : (in_side ? parts_.side : parts_.codes);
    const bool aligned = run.count % 4 == 0;
    const uint64_t at = (aligned ? 0 : index_ * run.count) + byte - run.first;
    if (aligned) part += index_ * (run.count / 4) * LaneCount();
    const Words words = hn::Load(WordTag(), part + at / 4 * LaneCount());
    const int distance = static_cast<int>(at % 4 * 8) + from - to;
    return distance >= 0 ? hn::ShiftRightSame(words, distance)
                         : hn::ShiftLeftSame(words, -distance);
  }

  // A number's bits, in each of the bytes that `ones` has a 1 in.
  HWY_INLINE Words Bits(gguf::Number number, uint32_t ones) const {
    const auto [low, high, zero, flipped] = number;
    const auto mask = [&](int bits, int to) MOE_VECTOR_LAMBDA {
      return hn::Set(WordTag(), (((1U << bits) - 1) << to) * ones);
    };
    const Words bits =
        hn::And(Shifted(low.byte, low.shift, 0), mask(low.bits, 0));
    if (high.bits == 0) return bits;
    return hn::OrAnd(bits, Shifted(high.byte, high.shift, low.bits),
                     mask(high.bits, low.bits));
  }

  HWY_INLINE Floats Value(gguf::Number number) const {
    const IntTag di;
    const Ints value = number.top_bit_flipped
                           ? hn::ShiftRight<24>(hn::BitCast(
                                 di, Shifted(number.low.byte, 0, 24)))
                           : hn::Sub(hn::BitCast(di, Bits(number, 1)),
                                     hn::Set(di, number.zero));
    return hn::ConvertTo(FloatTag(), value);
  }

  HWY_INLINE Floats Half(int byte) const {
    const hn::Rebind<uint16_t, FloatTag> narrow;
    const hn::Rebind<hwy::float16_t, FloatTag> halves;
    return hn::PromoteTo(
        FloatTag(),
        hn::BitCast(halves, hn::TruncateTo(narrow, Shifted(byte, 0, 0))));
  }

  HWY_INLINE Floats Factor() const {
    if (!kScheme.factor_is_exponent) return Half(kScheme.factor_byte);
    const IntTag di;
    const Ints one = hn::Set(di, 1);
    const Ints exponent =
        hn::BitCast(di, Bits({.low = {kScheme.factor_byte, 0, 8}}, 1));
    // The second is the larger only for the two subnormal powers.
    return hn::BitCast(FloatTag(),
                       hn::Max(hn::ShiftLeft<23>(hn::Sub(exponent, one)),
                               hn::ShiftLeft<21>(hn::Add(exponent, one))));
  }

  HWY_INLINE Words Step(int step) const {
    const Words bits = Bits(kCodes[step], 0x01010101);
    if (kHasTable) {
      return AsWords(hn::TableLookupBytes(
          hn::LoadDup128(ByteTag(), kTable.data()), AsBytes(bits)));
    }
    return kLarge ? AsWords(hn::Xor(AsBytes(bits), Byte(kOffset))) : bits;
  }

  // Calls body(step_at, scale, addend) for each group of the first `steps` of a
  // span. A weight is scale * (its byte - kOffset) + addend.
  template <typename Body>
  static HWY_INLINE void ForEachGroup(Block parts, int64_t span, int64_t steps,
                                      const Body& body) {
    const FloatTag d;
    const uint64_t first = span * (kSpan / kType.weights);
    const uint64_t end = first + (kByGroup ? steps / kBlockSteps : 1);
    for (uint64_t index = first; index < end; ++index) {
      const SchemeDecoder block(parts, index);
      const Floats factor = block.Factor();
      const Floats min_factor =
          kHasMins ? hn::Neg(block.Half(kScheme.min_factor_byte)) : hn::Zero(d);
      HWY_UNROLL(16)
      for (int group = 0; group < kGroups; ++group) {
        const Floats scale =
            kByGroup ? factor : hn::Mul(factor, block.Value(kScales[group]));
        Floats addend = hn::Zero(d);
        if (kHasMins) addend = hn::Mul(min_factor, block.Value(kMins[group]));
        if (kHasMins && kOffset != 0)
          addend = hn::MulAdd(scale, hn::Set(d, kOffset), addend);
        body(
            [&](int step)
                MOE_VECTOR_LAMBDA { return block.Step(group * kSteps + step); },
            scale, addend);
      }
    }
  }

  static void DecodeSpan(const StoredBlock& block, int64_t span,
                         const BlockProduct& product, uint32_t* lines) {
    const WordTag d;
    Prefetcher prefetcher = *product.prefetcher;
    const int64_t width = StripWidth();
    HWY_UNROLL(1)
    for (int64_t lane = 0; lane < width; lane += LaneCount()) {
      uint32_t* HWY_RESTRICT out = lines + lane;
      ForEachGroup(block.At(product.column + lane), span, product.steps,
                   [&](const auto& step_at, Floats scale,
                       Floats addend) MOE_VECTOR_LAMBDA {
                     prefetcher.Tick();
                     HWY_UNROLL(8)
                     for (int step = 0; step < kSteps; ++step)
                       hn::Store(step_at(step), d, out + step * StripWidth());
                     hn::Store(AsWords(scale), d, out + kSteps * StripWidth());
                     hn::Store(AsWords(addend), d,
                               out + (kSteps + 1) * StripWidth());
                     out += LinesInGroup(kSteps) * StripWidth();
                   });
    }
    *product.prefetcher = prefetcher;
  }

  // The same bits as through memory.
  static void MultiplyOneRow(const StoredBlock& block,
                             const BlockProduct& product) {
    // The cache lines of a group, for a vector of rows.
    constexpr uint32_t kLines = CeilDiv(
        kType.bytes() * hn::MaxLanes(FloatTag()), int64_t{64} * kGroups);
    Prefetcher prefetcher = *product.prefetcher;
    prefetcher.Pace<kLines>(product.prefetch_bytes,
                            kPanel / LaneCount() * product.steps / kSteps);
    HWY_UNROLL(1)
    for (int64_t column = 0; column < kPanel; column += LaneCount()) {
      const uint32_t* input = product.inputs[0] + product.word;
      const uint32_t* notes = product.inputs[0] + product.notes;
      HWY_UNROLL(1)
      for (int64_t span = 0; span * kSpan / 4 < product.steps; ++span) {
        const uint32_t* const span_notes = notes++;
        Floats total = hn::Zero(FloatTag());
        ForEachGroup(block.At(column), span, product.steps,
                     [&](const auto& step_at, Floats scale, Floats addend)
                         MOE_VECTOR_LAMBDA {
                           prefetcher.Tick<kLines>();
                           Ints sum = Math::Start(notes);
                           HWY_UNROLL(8)
                           for (int step = 0; step < kSteps; ++step)
                             sum = Math::Step(step_at(step), Broadcast(input++),
                                              sum);
                           total = Math::Add(sum, scale, addend, notes, total);
                           notes += 2;
                         });
        StoreTotal(total, span_notes, product.accumulate || span > 0,
                   product.sums[0] + column);
      }
    }
  }

  static constexpr SpanFunctions kFunctions = {kSteps, DecodeSpan,
                                               MultiplySpan<Math>, kOffset};

  static void Multiply(const StoredBlock& block, BlockProduct product,
                       uint32_t* scratch) {
    // Without a byte multiply, decoding is the least of the cost.
    if constexpr (kOn != Instruction::kWidenedBytes) {
      if (product.rows == 1) {
        return Observed(product.observer, 0, 1,
                        [&] { MultiplyOneRow(block, product); });
      }
    }
    DecodeAndMultiplySpans(kFunctions, block, product, scratch);
  }

  static void Expand(const StoredBlock& block, const Expansion& to) {
    ExpandSpans(kFunctions, block, to);
  }

  Block parts_;
  uint64_t index_;
};

}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // FORMATS_GGUF_DECODER_INL_H_
