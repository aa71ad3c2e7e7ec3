// mxfp4: an E2M1 nibble for each weight, and a power of two for each 32.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "formats/published.h"
#include "moe/formats/block_layout.h"
#include "moe/kernels/high_digits.h"
#include "moe/simd/quantize.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "formats/mxfp4.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "moe/kernels/decoding-inl.h"
#include "moe/kernels/groups-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

// With a wide lookup: groups whose exponent is within kWindow of a column's
// largest are exact 8-bit multiples of one scale. A pass takes those; later
// passes the rest.
constexpr int kWindow = 4;
constexpr float kUnit = 16;

// Table n holds the E2M1 values times kUnit / 2^n. The others are zero.
alignas(64) constexpr auto kWindowTables = ByteTable<128>([](int i) {
  const float factor = i / 16 < kWindow ? kUnit / (1 << i / 16) : 0;
  return static_cast<int>(E2M1::ToFloat(i % 16) * factor) + kInt8Offset;
});

// The largest of each word's four bytes, in all four.
HWY_INLINE Bytes LargestInWord(Bytes bytes) {
  bytes = hn::Max(bytes, AsBytes(hn::RotateRight<16>(AsWords(bytes))));
  return hn::Max(bytes, AsBytes(hn::RotateRight<8>(AsWords(bytes))));
}

template <Instruction kOn>
class WindowDecoder : public BlockDecoder<kOn, 8, kMxfp4Group / 8> {
 public:
  static constexpr bool kHasHighDigits = true;

  WindowDecoder(const StoredBlock& block, int64_t first_column, int pass)
      : WindowDecoder::BlockDecoder(block, first_column, pass) {
    const WordTag dw;
    // A short block repeats its last side word, which changes nothing.
    const int64_t last_word = block.words - block.code_words - 1;
    for (int64_t column = 0; column < StripWidth(); column += LaneCount()) {
      const auto for_each_word = [&](const auto& body) MOE_VECTOR_LAMBDA {
        HWY_UNROLL(4)
        for (int64_t word = 0; word < kSideWords; ++word)
          body(word, AsBytes(this->Side(std::min(word, last_word), column)));
      };
      // The largest exponent that the window at `top` misses. 0 counts as zero.
      const auto below_window = [&](Bytes top) MOE_VECTOR_LAMBDA {
        const Bytes ceiling = hn::SaturatedSub(top, Byte(kWindow));
        Bytes largest = Byte(0);
        for_each_word([&](int64_t /*word*/, Bytes exponents) MOE_VECTOR_LAMBDA {
          largest = hn::Max(
              largest,
              hn::IfThenZeroElse(hn::Gt(exponents, ceiling), exponents));
        });
        return largest;
      };
      Bytes top = Byte(0);
      for_each_word([&](int64_t /*word*/, Bytes exponents)
                        MOE_VECTOR_LAMBDA { top = hn::Max(top, exponents); });
      top = LargestInWord(top);
      for (int i = 0; i < pass; ++i) top = LargestInWord(below_window(top));
      more_ |= !hn::AllTrue(ByteTag(), hn::Eq(below_window(top), Byte(0)));
      for_each_word([&](int64_t word, Bytes exponents) MOE_VECTOR_LAMBDA {
        const Bytes distance = hn::Min(hn::Sub(top, exponents), Byte(kWindow));
        const Bytes table =
            hn::IfThenElse(hn::Gt(exponents, top), Byte(kWindow), distance);
        hn::Store(hn::ShiftLeft<4>(AsWords(table)), dw,
                  starts_ + word * kPanel + column);
      });
      const Floats power = hn::BitCast(
          FloatTag(), hn::ShiftLeft<23>(hn::ShiftRight<24>(AsWords(top))));
      hn::Store(hn::Mul(power, hn::Set(FloatTag(), 1 / kUnit)), FloatTag(),
                scales_ + column);
    }
  }

  bool NeedsAnotherPass() const { return more_; }
  const float* Scales() const { return scales_; }

  HWY_INLINE Bytes TablesOf(int64_t run, int64_t column) const {
    const Bytes word_starts = hn::And(hn::Iota(ByteTag(), 0), Byte(12));
    return hn::TableLookupBytes(
        AsBytes(hn::Load(WordTag(), starts_ + (run >> 2) * kPanel + column)),
        hn::Or(word_starts, Byte(static_cast<uint8_t>(run & 3))));
  }

  template <typename Emit>
  HWY_INLINE void Decode(Bytes starts, int64_t word, int64_t column,
                         const Emit& emit) const {
    const Bytes pairs = AsBytes(this->Codes(word, column));
    emit(LookUp(starts, pairs));
    emit(LookUp(starts, HighNibbles(pairs)));
  }

  HWY_INLINE Words DecodeStep(int64_t step, int64_t column) const {
    return LookUp(TablesOf(step >> 3, column),
                  AsBytes(hn::ShiftRightSame(this->Codes(step >> 1, column),
                                             static_cast<int>(step & 1) * 4)));
  }

 private:
  // In a whole block; each has four groups.
  static constexpr int64_t kSideWords = 4;

  static HWY_INLINE Words LookUp(Bytes starts, Bytes nibbles) {
    return AsWords(
        Lookup128(kWindowTables.data(), hn::OrAnd(starts, nibbles, Byte(15))));
  }

  HWY_ALIGN uint32_t starts_[kSideWords * kPanel];  // Of each group's table.
  HWY_ALIGN float scales_[kPanel];
  bool more_ = false;
};

// Otherwise each group is summed alone. Twice an E2M1 value is at most 12, so
// no inputs can overflow 16 bits, and each group's inputs get a scale of their
// own.
template <Instruction kOn>
struct Mxfp4Groups {
  using TotalTag = FloatTag;
  static constexpr Instruction kInstruction = kOn;
  static constexpr int kSteps = kMxfp4Group / 4;
  static constexpr int kNotes = 2;
  static constexpr int kOffset = kSignedWeights ? 0 : 12;
  alignas(16) static constexpr auto kTable = ByteTable<16>([](int code) {
    return static_cast<int>(2 * E2M1::ToFloat(code)) + kOffset;
  });

  static constexpr int kGroupsInSideWord = 4;

  static HWY_INLINE Words Power(Words exponents, int group) {
    return hn::ShiftRight<1>(
        hn::ShiftLeft<24>(hn::ShiftRightSame(exponents, 8 * group)));
  }

  static HWY_INLINE void StoreFactors(Words side, uint32_t* factors) {
    HWY_UNROLL(4)
    for (int group = 0; group < kGroupsInSideWord; ++group)
      hn::Store(Power(side, group), WordTag(), factors + group * StripWidth());
  }

  static HWY_INLINE Floats Add(Ints sum, Words power, const uint32_t* notes,
                               Floats total) {
    const FloatTag d;
    return hn::MulAdd(hn::Mul(hn::ConvertTo(d, WholeSum<kOn>(sum)),
                              hn::BitCast(d, Broadcast(notes + 1))),
                      hn::BitCast(d, power), total);
  }

  static void Quantize(const float* values, int64_t count, uint32_t* codes,
                       uint32_t* notes) {
    const IntTag di;
    notes += kInputBlockWords;
    for (int64_t first = 0; first < count;
         first += kMxfp4Group, notes += kNotes) {
      // As integers, magnitudes keep their order and NaN is the largest.
      Ints largest = hn::Zero(di);
      for (int64_t i = first; i < first + kMxfp4Group; i += LaneCount()) {
        largest =
            hn::Max(largest,
                    hn::BitCast(di, hn::Abs(hn::Load(FloatTag(), values + i))));
      }
      const float scale =
          std::bit_cast<float>(hn::ReduceMax(di, largest)) / 127;
      auto sum = hn::Zero(StepIntTag());
      for (int64_t i = first; i < first + kMxfp4Group; i += 16) {
        hn::StoreU(RoundFourSteps(
                       values + i, Reciprocal(scale),
                       [&](int /*step*/, auto integers)
                           MOE_VECTOR_LAMBDA { sum = hn::Add(sum, integers); }),
                   StepByteTag(), reinterpret_cast<int8_t*>(codes) + i);
      }
      sum = hn::Add(sum, hn::Reverse2(StepIntTag(), sum));
      notes[0] =
          StartingNote<kOn>(kOffset, hn::GetLane(sum), hn::ExtractLane(sum, 2));
      notes[1] = std::bit_cast<uint32_t>(scale / 2);
    }
  }

  static void Expand(const StoredBlock& block, const Expansion& to) {
    const FloatTag d;
    ExpandSteps(
        block, to, [](int64_t step, int byte) { return 4 * step + byte; },
        [&](Block parts, int64_t step, int byte) MOE_VECTOR_LAMBDA {
          const Bytes twice =
              hn::Sub(Lookup16(kTable.data(), NibblesAt(parts.codes, step, 0)),
                      Byte(kOffset));
          return hn::Mul(
              hn::Mul(hn::ConvertTo(d, SignedByte(AsWords(twice), byte)),
                      hn::Set(d, 0.5F)),
              hn::BitCast(
                  d, Power(hn::Load(WordTag(), parts.side + step / kSteps / 4 *
                                                                StripWidth()),
                           static_cast<int>(step / kSteps % 4))));
        });
  }
};

void OfferMxfp4(std::vector<Kernel>& kernels) {
  ForEachGroupInstruction([&](auto instruction) {
    if constexpr (kHasWideLookup) {
      kernels.push_back(DecodingKernel<WindowDecoder<instruction>>(
          {moe::QuantizeWithHighDigits, kInputBlockWords}));
    } else {
      kernels.push_back(GroupKernel<Mxfp4Groups<instruction>>());
    }
  });
}

}  // namespace
}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe {
namespace {

// An E8M0 exponent is the exponent field of the f32 power of two.
uint8_t ExponentOf(float value) {
  return static_cast<uint8_t>(std::bit_cast<uint32_t>(value) >> 23);
}

// A kernel's time grows with the spread of a block's exponents, so a group of
// zeros takes the largest, as do the spare bytes.
void StoreExponents(int64_t groups, const float* scales, const uint32_t* codes,
                    uint8_t* exponents) {
  const auto is_zero = [&](int64_t group) {
    uint64_t halves[2];
    std::memcpy(halves, codes + group * (kMxfp4Group / 8), sizeof halves);
    return ((halves[0] | halves[1]) & 0x7777777777777777) == 0 &&
           std::isfinite(scales[group]);
  };
  // A group's first word nearly always shows that it is not zero.
  bool plain = groups % 4 == 0;
  for (int64_t group = 0; group < groups; ++group) {
    exponents[group] = ExponentOf(scales[group]);
    if ((codes[group * (kMxfp4Group / 8)] & 0x77777777) == 0) [[unlikely]]
      plain = plain && !is_zero(group);
  }
  if (plain) return;
  uint8_t largest = 0;
  for (int64_t group = 0; group < groups; ++group) {
    if (!is_zero(group)) largest = std::max(largest, exponents[group]);
  }
  for (int64_t group = 0; group < RoundUp(groups, 4); ++group) {
    if (group >= groups || is_zero(group)) exponents[group] = largest;
  }
}

void Import(int64_t count, int64_t weights, const void* codes,
            const float* scales, BlockParts<uint32_t> first, int64_t stride) {
  kMxfp4Order.FromPublished(codes, count, weights / 8, first.codes, stride);
  const int64_t groups = weights / kMxfp4Group;
  for (int64_t i = 0; i < count; ++i) {
    StoreExponents(groups, scales + i * groups, first.codes + i * stride,
                   reinterpret_cast<uint8_t*>(first.side + i * stride));
  }
}

// The OCP rule: a group's largest weight has E2M1's largest exponent, 2.
void Encode(std::span<float> values, BlockParts<uint32_t> block) {
  float scales[kLongestBlock / kMxfp4Group];
  for (size_t group = 0; group < values.size() / kMxfp4Group; ++group) {
    const std::span<float> members =
        values.subspan(group * kMxfp4Group, kMxfp4Group);
    const float largest = LargestMagnitude(members);
    const uint32_t exponent = std::max(ExponentOf(largest) - 2, 0);
    scales[group] =
        std::isfinite(largest) ? std::bit_cast<float>(exponent << 23) : NAN;
    const float factor = Reciprocal(scales[group]);
    for (float& value : members) value *= factor;
  }
  PackCodes<4>(std::ssize(values), block.codes,
               [&](int64_t i) { return E2M1::FromFloat(values[i]); });
  Import(1, std::ssize(values), block.codes, scales, block, 0);
}

// A CPU mispredicts the branches of E2M1::ToFloat, and a table has none.
struct TabledMxfp4Layout : Mxfp4Layout {
  static constexpr std::array<float, 16> kValues = [] {
    std::array<float, 16> values{};
    for (uint32_t code = 0; code < values.size(); ++code)
      values[code] = E2M1::ToFloat(code);
    return values;
  }();
  static float Code(Block block, int i) { return kValues[Nibble(block, i)]; }
};

MOE_REGISTER_FORMAT({
    .name = "mxfp4",
    .geometry = {.block_weights = kLongestBlock,
                 .granule = kMxfp4Group,
                 .code_bits = 4,
                 .weights_per_side_word = 4 * kMxfp4Group},
    .decode = DecodeBlock<TabledMxfp4Layout, kMxfp4Group>,
    .encode = Encode,
    .import = Import,
    .weights_per_scale = kMxfp4Group,
});
MOE_REGISTER_KERNELS("mxfp4", OfferMxfp4);

}  // namespace
}  // namespace moe
#endif  // HWY_ONCE
