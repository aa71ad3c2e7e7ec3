#include "backends/highway/kernels/decoders.h"

#include <array>
#include <bit>
#include <cstdint>

#include "moe/formats/codebooks.h"
#include "moe/formats/minifloat.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/highway/kernels/decoders.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "backends/highway/kernels/target-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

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

// These store a vector at `out`, in one step or widened to two, and move on.

template <typename V>
HWY_INLINE void Emit(V v, uint32_t*& out) {
  hn::Store(hn::BitCast(WordTag(), v), WordTag(), out);
  out += StripWidth();
}

template <typename V>
HWY_INLINE void EmitBf16Pairs(V v, uint32_t*& out) {
  if (kHasBf16Dot) return Emit(v, out);
  const Words words = hn::BitCast(WordTag(), v);
  Emit(hn::ShiftLeft<16>(words), out);
  Emit(hn::And(words, hn::Set(WordTag(), 0xFFFF0000U)), out);
}

HWY_INLINE void EmitIntegers(Shorts even, Shorts odd, uint32_t*& out) {
  if (kHasInt8Dot)
    return Emit(hn::Xor(JoinEven(AsBytes(odd), AsBytes(even)),
                        AsShorts(Byte(kInt8Offset))),
                out);
  Emit(even, out);
  Emit(odd, out);
}

// Calls decode(codes, out) on each vector. It emits `kSteps` steps.
template <int kSteps, typename Decode>
HWY_INLINE bool DecodeEach(const DecodeJob& job, const Decode& decode) {
  Prefetcher prefetcher = *job.prefetcher;
  const uint32_t* codes = job.codes;
  uint32_t* line = job.out;
  for (int64_t left = job.code_words; left > 0;
       --left, codes += kPanel, line += kSteps * StripWidth()) {
    prefetcher.Tick();
    for (int64_t column = 0; column < StripWidth(); column += LaneCount()) {
      uint32_t* out = line + column;
      decode(AsBytes(hn::Load(WordTag(), codes + column)), out);
    }
  }
  *job.prefetcher = prefetcher;
  return false;
}

constexpr int kStepsPerPair = kHasBf16Dot ? 1 : 2;
constexpr int kStepsPerQuad = kHasInt8Dot ? 1 : 2;

bool DecodeBf16(const DecodeJob& job) {
  return DecodeEach<kStepsPerPair>(
      job, [](Bytes codes, uint32_t*& out)
               MOE_VECTOR_LAMBDA { EmitBf16Pairs(codes, out); });
}

bool DecodeF16(const DecodeJob& job) {
  return DecodeEach<2>(job, [](Bytes codes, uint32_t*& out) MOE_VECTOR_LAMBDA {
    const auto widen = [](Words words) MOE_VECTOR_LAMBDA {
      const auto bits = hn::TruncateTo(hn::Rebind<uint16_t, FloatTag>(), words);
      return hn::PromoteTo(
          FloatTag(),
          hn::BitCast(hn::Rebind<hwy::float16_t, FloatTag>(), bits));
    };
    const Words words = hn::BitCast(WordTag(), codes);
    Emit(widen(words), out);
    Emit(widen(hn::ShiftRight<16>(words)), out);
  });
}

bool DecodeInt8(const DecodeJob& job) {
  return DecodeEach<kStepsPerQuad>(
      job, [](Bytes codes, uint32_t*& out) MOE_VECTOR_LAMBDA {
        const Shorts values = AsShorts(hn::Xor(codes, Byte(kInt8Offset)));
        EmitIntegers(hn::ShiftRight<8>(hn::ShiftLeft<8>(values)),
                     hn::ShiftRight<8>(values), out);
      });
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

HWY_INLINE void EmitBf16Bytes(Bytes high, Bytes low, uint32_t*& out) {
  EmitBf16Pairs(JoinEven(high, low), out);
  EmitBf16Pairs(JoinOdd(high, low), out);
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

bool DecodeFp8(const DecodeJob& job) {
  alignas(64) static constexpr auto kHigh = Bf16Bytes<128>(24, E4M3::ToFloat);
  alignas(64) static constexpr auto kLow = Bf16Bytes<128>(16, E4M3::ToFloat);
  return DecodeEach<2 * kStepsPerPair>(
      job, [](Bytes codes, uint32_t*& out) MOE_VECTOR_LAMBDA {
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
          high =
              hn::OrAnd(high, magnitude,
                        hn::VecFromMask(
                            ByteTag(), hn::Eq(magnitude, Byte(0x7F))));  // NaN.
        }
        EmitBf16Bytes(hn::OrAnd(high, codes, Byte(0x80)), low, out);
      });
}

bool DecodeInt4Grouped(const DecodeJob& job) {
  constexpr auto kValue = [](int code) { return static_cast<float>(code - 8); };
  alignas(16) static constexpr auto kHigh = Bf16Bytes<16>(24, kValue);
  alignas(16) static constexpr auto kLow = Bf16Bytes<16>(16, kValue);
  return DecodeEach<4 * kStepsPerPair>(
      job, [](Bytes codes, uint32_t*& out) MOE_VECTOR_LAMBDA {
        EmitBf16Bytes(Lookup16(kHigh.data(), codes),
                      Lookup16(kLow.data(), codes), out);
        codes = HighNibbles(codes);
        EmitBf16Bytes(Lookup16(kHigh.data(), codes),
                      Lookup16(kLow.data(), codes), out);
      });
}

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

// Decodes runs of kRunWords words. table_of(run, column) gives each byte's
// table for that run, in its low three bits.
template <int kRunWords, typename TableOf>
HWY_INLINE void DecodeCodebook(const Tables& tables, const DecodeJob& job,
                               const TableOf& table_of) {
  Prefetcher prefetcher = *job.prefetcher;
  const uint32_t* const codes = job.codes;
  uint32_t* const start = job.out;
  for (int64_t run = 0, runs = job.code_words / kRunWords; run < runs; ++run) {
    for (int64_t column = 0; column < StripWidth(); column += LaneCount()) {
      for (int i = 0; i < kRunWords / kTileVectors; ++i) prefetcher.Tick();
      const Bytes table = hn::And(table_of(run, column), Byte(7));
      const Bytes table_start = AsBytes(hn::ShiftLeft<4>(AsShorts(table)));
      const Bytes high = Lookup16(tables.multiplier_high, table);
      const Bytes low = Lookup16(tables.multiplier_low, table);
      const Shorts even_multiplier = JoinEven(high, low);
      const Shorts odd_multiplier = JoinOdd(high, low);
      uint32_t* out =
          start + run * kRunWords * 2 * kStepsPerQuad * StripWidth() + column;
      const auto expand = [&](Bytes nibbles) MOE_VECTOR_LAMBDA {
        if (kHasVnni)
          return Emit(Lookup128(tables.offset_values,
                                hn::OrAnd(table_start, nibbles, Byte(15))),
                      out);
        const Shorts base = AsShorts(Lookup16(tables.base, nibbles));
        EmitIntegers(
            hn::MulFixedPoint15(hn::ShiftLeft<8>(base), even_multiplier),
            hn::MulFixedPoint15(hn::And(base, hn::Set(Int16Tag(), -256)),
                                odd_multiplier),
            out);
      };
      HWY_UNROLL(8)
      for (int64_t word = 0; word < kRunWords; ++word) {
        const Bytes pairs = AsBytes(hn::Load(
            WordTag(), codes + (run * kRunWords + word) * kPanel + column));
        expand(pairs);
        expand(HighNibbles(pairs));
      }
    }
  }
  *job.prefetcher = prefetcher;
}

bool DecodeInt4(const DecodeJob& job) {
  static constexpr Tables kTables(kInt4Codebook);
  DecodeCodebook<kInt4Run / 8>(
      kTables, job,
      [side = job.side](int64_t run, int64_t column) MOE_VECTOR_LAMBDA {
        const Words word =
            hn::Load(WordTag(), side + run / 2 * kPanel + column);
        return AsBytes(hn::ShiftRightSame(word, static_cast<int>(run % 2 * 4)));
      });
  return false;
}

// The largest of each word's four bytes, in all four.
HWY_INLINE Bytes LargestInWord(Bytes bytes) {
  bytes = hn::Max(bytes,
                  AsBytes(hn::RotateRight<16>(hn::BitCast(WordTag(), bytes))));
  return hn::Max(bytes,
                 AsBytes(hn::RotateRight<8>(hn::BitCast(WordTag(), bytes))));
}

// Groups whose exponent is within kMxfp4Window of a column's largest are exact
// 8-bit multiples of one scale. A pass takes those; later passes the rest.
bool DecodeMxfp4(const DecodeJob& job) {
  static constexpr Tables kTables(kMxfp4Codebook);
  constexpr int kRunWords = kMxfp4Group / 8;
  const WordTag dw;
  const int64_t side_words = CeilDiv(job.code_words, int64_t{4} * kRunWords);
  HWY_ALIGN uint32_t tables[4 * kPanel];
  bool more = false;
  for (int64_t column = 0; column < StripWidth(); column += LaneCount()) {
    const auto exponents = [&](int64_t word) MOE_VECTOR_LAMBDA {
      return AsBytes(hn::Load(dw, job.side + word * kPanel + column));
    };
    // Exponents up to `ceiling` are still to do. Exponent 0 counts as zero.
    Bytes ceiling = Byte(255);
    const auto largest_left = [&]() MOE_VECTOR_LAMBDA {
      Bytes largest = Byte(0);
      for (int64_t word = 0; word < side_words; ++word) {
        largest = hn::Max(largest,
                          hn::IfThenZeroElse(hn::Gt(exponents(word), ceiling),
                                             exponents(word)));
      }
      return largest;
    };
    Bytes top = ceiling;
    for (int pass = 0; pass <= job.pass; ++pass) {
      top = LargestInWord(largest_left());
      ceiling = hn::SaturatedSub(top, Byte(kMxfp4Window));
    }
    more = more || !hn::AllTrue(ByteTag(), hn::Eq(largest_left(), Byte(0)));
    for (int64_t word = 0; word < side_words; ++word) {
      const Bytes below_top =
          hn::Min(hn::Sub(top, exponents(word)), Byte(kMxfp4Window));
      const Bytes table = hn::IfThenElse(hn::Gt(exponents(word), top),
                                         Byte(kMxfp4Window), below_top);
      hn::Store(hn::BitCast(dw, table), dw, tables + word * kPanel + column);
    }
    const Floats power = hn::BitCast(
        FloatTag(),
        hn::ShiftLeft<23>(hn::ShiftRight<24>(hn::BitCast(dw, top))));
    hn::Store(hn::Mul(power, hn::Set(FloatTag(), 1 / kMxfp4Unit)), FloatTag(),
              job.scales + column);
  }
  DecodeCodebook<kRunWords>(
      kTables, job, [&](int64_t run, int64_t column) MOE_VECTOR_LAMBDA {
        const Bytes word_starts = hn::And(hn::Iota(ByteTag(), 0), Byte(12));
        return hn::TableLookupBytes(
            AsBytes(hn::Load(dw, tables + run / 4 * kPanel + column)),
            hn::Or(word_starts, Byte(static_cast<uint8_t>(run % 4))));
      });
  return more;
}

Decoder GetDecoder(Format::Type type) {
  switch (type) {
    case Format::Type::kF32:
      return nullptr;
    case Format::Type::kBF16:
      return kHasBf16Dot ? nullptr : DecodeBf16;
    case Format::Type::kF16:
      return DecodeF16;
    case Format::Type::kInt8:
      return kHasInt8Dot ? nullptr : DecodeInt8;
    case Format::Type::kInt4:
      return DecodeInt4;
    case Format::Type::kMxfp4:
      return DecodeMxfp4;
    case Format::Type::kFp8:
      return DecodeFp8;
    case Format::Type::kInt4Grouped:
      return DecodeInt4Grouped;
  }
  return nullptr;
}

}  // namespace
}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe {

HWY_EXPORT(GetDecoder);

Decoder DecoderFor(Format::Type type) {
  return HWY_DYNAMIC_DISPATCH(GetDecoder)(type);
}

}  // namespace moe
#endif  // HWY_ONCE
