// The vector decode of each format, into words that the target multiplies.
//
// A codec is made for one DecodeJob. For one vector of columns,
// TablesOf(run, column) is what a run of kRunWords code words has in common,
// and Decode(tables, word, column, emit) calls emit(words) for each step of a
// word.

#if defined(BACKENDS_HIGHWAY_KERNELS_CODECS_INL_H_) == \
    defined(HWY_TARGET_TOGGLE)
#ifdef BACKENDS_HIGHWAY_KERNELS_CODECS_INL_H_
#undef BACKENDS_HIGHWAY_KERNELS_CODECS_INL_H_
#else
#define BACKENDS_HIGHWAY_KERNELS_CODECS_INL_H_
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "backends/highway/kernels/decoders.h"
#include "backends/highway/kernels/tile-inl.h"
#include "moe/formats/codebooks.h"
#include "moe/formats/minifloat.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {

using Bytes = hn::Vec<ByteTag>;
using Shorts = hn::Vec<Int16Tag>;

template <typename V>
HWY_INLINE Bytes AsBytes(V v) {
  return hn::BitCast(ByteTag(), v);
}

template <typename V>
HWY_INLINE Shorts AsShorts(V v) {
  return hn::BitCast(Int16Tag(), v);
}

HWY_INLINE Bytes Byte(uint8_t value) { return hn::Set(ByteTag(), value); }

// Each byte's high nibble in its low bits. The high bits are not cleared.
HWY_INLINE Bytes HighNibbles(Bytes bytes) {
  return AsBytes(hn::ShiftRight<4>(hn::BitCast(Uint16Tag(), bytes)));
}

HWY_INLINE Bytes Lookup16(const void* table, Bytes nibbles) {
  return hn::TableLookupBytes(
      hn::LoadDup128(ByteTag(), static_cast<const uint8_t*>(table)),
      hn::And(nibbles, Byte(15)));
}

// The even bytes of `high` and `low` as 16-bit values, and the odd bytes.
HWY_INLINE Shorts JoinEven(Bytes high, Bytes low) {
  return hn::OrAnd(hn::ShiftLeft<8>(AsShorts(high)), AsShorts(low),
                   hn::Set(Int16Tag(), 0xFF));
}
HWY_INLINE Shorts JoinOdd(Bytes high, Bytes low) {
  const Shorts shifted =
      AsShorts(hn::ShiftRight<8>(hn::BitCast(Uint16Tag(), low)));
  return hn::OrAnd(shifted, AsShorts(high), hn::Set(Int16Tag(), -256));
}

template <typename V>
HWY_INLINE Words AsWords(V v) {
  return hn::BitCast(WordTag(), v);
}

// The low 7 bits of `indices` count.
HWY_INLINE Bytes Lookup128(const uint8_t* table, Bytes indices) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL
  const ByteTag d;
  return hn::TwoTablesLookupLanes(d, hn::LoadU(d, table),
                                  hn::LoadU(d, table + 64),
                                  hn::IndicesFromVec(d, indices));
#else
  static_cast<void>(table);
  return indices;  // Not reached.
#endif
}

// These emit one step, or two if the target needs the values widened.

template <typename Emit>
HWY_INLINE void EmitBf16Pairs(Words pairs, const Emit& emit) {
  if (kHasBf16Dot) return emit(pairs);
  emit(hn::ShiftLeft<16>(pairs));
  emit(hn::And(pairs, hn::Set(WordTag(), 0xFFFF0000U)));
}

template <typename Emit>
HWY_INLINE void EmitIntegers(Shorts even, Shorts odd, const Emit& emit) {
  if (kHasInt8Dot)
    return emit(AsWords(hn::Xor(AsBytes(JoinEven(AsBytes(odd), AsBytes(even))),
                                Byte(kInt8Offset))));
  emit(AsWords(even));
  emit(AsWords(odd));
}

template <typename Emit>
HWY_INLINE void EmitBf16Bytes(Bytes high, Bytes low, const Emit& emit) {
  EmitBf16Pairs(AsWords(JoinEven(high, low)), emit);
  EmitBf16Pairs(AsWords(JoinOdd(high, low)), emit);
}

// One byte of the bf16 form of each of kSize values.
template <int kSize, typename ValueOf>
constexpr std::array<uint8_t, kSize> Bf16Bytes(int shift, ValueOf value_of) {
  std::array<uint8_t, kSize> bytes{};
  for (int i = 0; i < kSize; ++i)
    bytes[i] =
        static_cast<uint8_t>(std::bit_cast<uint32_t>(value_of(i)) >> shift);
  return bytes;
}

template <Format::Type kType, int kWeightsPerWord, int kWordsInRun = 1>
class Codec {
 public:
  static constexpr Arithmetic kArithmetic =
      ArithmeticFor({kType}, kHasBf16Dot, kHasInt8Dot);
  static constexpr int64_t kRunWords = kWordsInRun;
  static constexpr int64_t kStepsPerWord =
      kWeightsPerWord / ValuesPerWord(kArithmetic);
  static constexpr bool kMayHaveHighDigits = kType == Format::Type::kMxfp4;

  explicit Codec(const DecodeJob& job) : side_(job.side), codes_(job.codes) {}

  static bool NeedsAnotherPass() { return false; }
  static HWY_INLINE Bytes TablesOf(int64_t /*run*/, int64_t /*column*/) {
    return Byte(0);
  }

 protected:
  HWY_INLINE Words Side(int64_t word, int64_t column) const {
    return hn::Load(WordTag(), side_ + word * kPanel + column);
  }
  HWY_INLINE Words Codes(int64_t word, int64_t column) const {
    return hn::Load(WordTag(), codes_ + word * kPanel + column);
  }

 private:
  const uint32_t* side_;
  const uint32_t* codes_;
};

struct Bf16Codec : Codec<Format::Type::kBF16, 2> {
  using Codec::Codec;

  template <typename Emit>
  HWY_INLINE void Decode(Bytes /*tables*/, int64_t word, int64_t column,
                         const Emit& emit) const {
    EmitBf16Pairs(Codes(word, column), emit);
  }
};

struct F16Codec : Codec<Format::Type::kF16, 2> {
  using Codec::Codec;

  template <typename Emit>
  HWY_INLINE void Decode(Bytes /*tables*/, int64_t word, int64_t column,
                         const Emit& emit) const {
    emit(Widen(Codes(word, column)));
    emit(Widen(hn::ShiftRight<16>(Codes(word, column))));
  }

  static HWY_INLINE Words Widen(Words low_halves) {
    const auto bits =
        hn::TruncateTo(hn::Rebind<uint16_t, FloatTag>(), low_halves);
    return AsWords(hn::PromoteTo(
        FloatTag(), hn::BitCast(hn::Rebind<hwy::float16_t, FloatTag>(), bits)));
  }
};

struct Int8Codec : Codec<Format::Type::kInt8, 4> {
  using Codec::Codec;

  template <typename Emit>
  HWY_INLINE void Decode(Bytes /*tables*/, int64_t word, int64_t column,
                         const Emit& emit) const {
    const Shorts values =
        AsShorts(hn::Xor(AsBytes(Codes(word, column)), Byte(kInt8Offset)));
    EmitIntegers(hn::ShiftRight<8>(hn::ShiftLeft<8>(values)),
                 hn::ShiftRight<8>(values), emit);
  }
};

struct Fp8Codec : Codec<Format::Type::kFp8, 4> {
  using Codec::Codec;

  alignas(64) static constexpr auto kHigh = Bf16Bytes<128>(24, E4M3::ToFloat);
  alignas(64) static constexpr auto kLow = Bf16Bytes<128>(16, E4M3::ToFloat);

  template <typename Emit>
  HWY_INLINE void Decode(Bytes /*tables*/, int64_t word, int64_t column,
                         const Emit& emit) const {
    const Bytes codes = AsBytes(Codes(word, column));
    const Bytes magnitude = hn::And(codes, Byte(0x7F));
    Bytes high = Lookup128(kHigh.data(), magnitude);
    Bytes low = Lookup128(kLow.data(), magnitude);
    if (!kHasVnni) {
      // A normal value needs only a shift and a new exponent bias.
      const auto in_table =
          hn::Lt(hn::BitCast(Int8Tag(), magnitude), hn::Set(Int8Tag(), 16));
      const auto small = hn::RebindMask(ByteTag(), in_table);
      high = hn::Add(hn::And(HighNibbles(magnitude), Byte(7)),
                     Byte(E4M3::kRebias >> 24));
      high = hn::IfThenElse(small, Lookup16(kHigh.data(), magnitude), high);
      low = hn::IfThenElse(small, Lookup16(kLow.data(), magnitude),
                           hn::ShiftLeft<4>(magnitude));
      high = hn::OrAnd(
          high, magnitude,
          hn::VecFromMask(ByteTag(), hn::Eq(magnitude, Byte(0x7F))));  // NaN.
    }
    EmitBf16Bytes(hn::OrAnd(high, codes, Byte(0x80)), low, emit);
  }
};

constexpr float GroupedInt4Value(int code) {
  return static_cast<float>(code - 8);
}

struct Int4GroupedCodec : Codec<Format::Type::kInt4Grouped, 8> {
  using Codec::Codec;

  alignas(16) static constexpr auto kHigh = Bf16Bytes<16>(24, GroupedInt4Value);
  alignas(16) static constexpr auto kLow = Bf16Bytes<16>(16, GroupedInt4Value);

  template <typename Emit>
  HWY_INLINE void Decode(Bytes /*tables*/, int64_t word, int64_t column,
                         const Emit& emit) const {
    const Bytes low = AsBytes(Codes(word, column));
    const Bytes high = HighNibbles(low);
    EmitBf16Bytes(Lookup16(kHigh.data(), low), Lookup16(kLow.data(), low),
                  emit);
    EmitBf16Bytes(Lookup16(kHigh.data(), high), Lookup16(kLow.data(), high),
                  emit);
  }
};

// A codebook in the forms that the lookups take.
struct Tables {
  constexpr explicit Tables(const Codebook& codebook) {
    for (int table = 0; table < Codebook::kTables; ++table) {
      multiplier_low[table] = static_cast<uint8_t>(codebook.multipliers[table]);
      multiplier_high[table] =
          static_cast<uint8_t>(codebook.multipliers[table] >> 8);
      for (int code = 0; code < Codebook::kCodes; ++code) {
        base[code] = codebook.base[code];
        offset_values[table * Codebook::kCodes + code] =
            static_cast<uint8_t>(codebook.Value(table, code) + kInt8Offset);
      }
    }
  }

  alignas(64) uint8_t offset_values[Codebook::kTables * Codebook::kCodes]{};
  int8_t base[16]{};
  uint8_t multiplier_low[16]{};
  uint8_t multiplier_high[16]{};
};

// Emits the values of `nibbles`. Each byte of `table` is below 8.
template <typename Emit>
HWY_INLINE void LookUp(const Tables& tables, Bytes table, Bytes nibbles,
                       const Emit& emit) {
  if (kHasVnni) {
    const Bytes start = AsBytes(hn::ShiftLeft<4>(AsShorts(table)));
    return emit(AsWords(
        Lookup128(tables.offset_values, hn::OrAnd(start, nibbles, Byte(15)))));
  }
  const Bytes high = Lookup16(tables.multiplier_high, table);
  const Bytes low = Lookup16(tables.multiplier_low, table);
  const Shorts base = AsShorts(Lookup16(tables.base, nibbles));
  EmitIntegers(hn::MulFixedPoint15(hn::ShiftLeft<8>(base), JoinEven(high, low)),
               hn::MulFixedPoint15(hn::And(base, hn::Set(Int16Tag(), -256)),
                                   JoinOdd(high, low)),
               emit);
}

template <Format::Type kType, const Codebook& kCodebook, int kWordsInRun>
class CodebookCodec : public Codec<kType, 8, kWordsInRun> {
 public:
  using Codec<kType, 8, kWordsInRun>::Codec;

  template <typename Emit>
  HWY_INLINE void Decode(Bytes tables, int64_t word, int64_t column,
                         const Emit& emit) const {
    const Bytes pairs = AsBytes(this->Codes(word, column));
    LookUp(kTables, tables, pairs, emit);
    LookUp(kTables, tables, HighNibbles(pairs), emit);
  }

 protected:
  static constexpr Tables kTables{kCodebook};
};

struct Int4Codec
    : CodebookCodec<Format::Type::kInt4, kInt4Codebook, kInt4Run / 8> {
  using CodebookCodec::CodebookCodec;

  HWY_INLINE Bytes TablesOf(int64_t run, int64_t column) const {
    const Words tables = hn::ShiftRightSame(Side(run >> 1, column),
                                            static_cast<int>(run & 1) * 4);
    return hn::And(AsBytes(tables), Byte(7));
  }
};

// The largest of each word's four bytes, in all four.
HWY_INLINE Bytes LargestInWord(Bytes bytes) {
  bytes = hn::Max(bytes,
                  AsBytes(hn::RotateRight<16>(hn::BitCast(WordTag(), bytes))));
  return hn::Max(bytes,
                 AsBytes(hn::RotateRight<8>(hn::BitCast(WordTag(), bytes))));
}

// Groups whose exponent is within kMxfp4Window of a column's largest are exact
// 8-bit multiples of one scale. A pass takes those; later passes the rest.
class Mxfp4Codec : public CodebookCodec<Format::Type::kMxfp4, kMxfp4Codebook,
                                        kMxfp4Group / 8> {
 public:
  explicit Mxfp4Codec(const DecodeJob& job) : CodebookCodec(job) {
    const WordTag dw;
    // A short block repeats its last side word, which changes nothing.
    const int64_t last_word = (job.code_words - 1) / (kSideWords * kRunWords);
    for (int64_t column = 0; column < StripWidth(); column += LaneCount()) {
      const auto for_each_word = [&](const auto& body) MOE_VECTOR_LAMBDA {
        HWY_UNROLL(4)
        for (int64_t word = 0; word < kSideWords; ++word)
          body(word, AsBytes(Side(std::min(word, last_word), column)));
      };
      // The largest exponent that the window at `top` misses. 0 counts as zero.
      const auto below_window = [&](Bytes top) MOE_VECTOR_LAMBDA {
        const Bytes ceiling = hn::SaturatedSub(top, Byte(kMxfp4Window));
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
      for (int pass = 0; pass < job.pass; ++pass)
        top = LargestInWord(below_window(top));
      more_ |= !hn::AllTrue(ByteTag(), hn::Eq(below_window(top), Byte(0)));
      for_each_word([&](int64_t word, Bytes exponents) MOE_VECTOR_LAMBDA {
        const Bytes distance =
            hn::Min(hn::Sub(top, exponents), Byte(kMxfp4Window));
        const Bytes table = hn::IfThenElse(hn::Gt(exponents, top),
                                           Byte(kMxfp4Window), distance);
        hn::Store(AsWords(table), dw, tables_ + word * kPanel + column);
      });
      const Floats power = hn::BitCast(
          FloatTag(), hn::ShiftLeft<23>(hn::ShiftRight<24>(AsWords(top))));
      hn::Store(hn::Mul(power, hn::Set(FloatTag(), 1 / kMxfp4Unit)), FloatTag(),
                job.scales + column);
    }
  }

  bool NeedsAnotherPass() const { return more_; }

  HWY_INLINE Bytes TablesOf(int64_t run, int64_t column) const {
    const Bytes word_starts = hn::And(hn::Iota(ByteTag(), 0), Byte(12));
    return hn::TableLookupBytes(
        AsBytes(hn::Load(WordTag(), tables_ + (run >> 2) * kPanel + column)),
        hn::Or(word_starts, Byte(static_cast<uint8_t>(run & 3))));
  }

  // For 8-bit arithmetic.
  HWY_INLINE Words DecodeStep(int64_t step, int64_t column) const {
    const Words nibbles = hn::ShiftRightSame(Codes(step >> 1, column),
                                             static_cast<int>(step & 1) * 4);
    Words values = nibbles;
    LookUp(kTables, TablesOf(step >> 3, column), AsBytes(nibbles),
           [&](Words words) MOE_VECTOR_LAMBDA { values = words; });
    return values;
  }

 private:
  static constexpr int64_t kSideWords =
      4;  // In a whole block; each has four groups.

  HWY_ALIGN uint32_t tables_[kSideWords * kPanel];
  bool more_ = false;
};

}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // BACKENDS_HIGHWAY_KERNELS_CODECS_INL_H_
