// fp8: an E4M3 byte for each weight, and a scale for each `scale_group`.

#include <cstdint>
#include <span>
#include <vector>

#include "formats/published.h"
#include "moe/formats/block_layout.h"
#include "moe/simd/quantize.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "formats/fp8.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "moe/kernels/decoding-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

alignas(64) constexpr auto kHigh = Bf16Bytes<128>(24, E4M3::ToFloat);
alignas(64) constexpr auto kLow = Bf16Bytes<128>(16, E4M3::ToFloat);

template <Instruction kOn>
struct Fp8Decoder : BlockDecoder<kOn, 4> {
  using BlockDecoder<kOn, 4>::BlockDecoder;

  template <typename Emit>
  HWY_INLINE void Decode(Bytes /*tables*/, int64_t word, int64_t column,
                         const Emit& emit) const {
    const Bytes codes = AsBytes(this->Codes(word, column));
    const Bytes magnitude = hn::And(codes, Byte(0x7F));
    Bytes high = Lookup128(kHigh.data(), magnitude);
    Bytes low = Lookup128(kLow.data(), magnitude);
    if (!kHasWideLookup) {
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
    EmitBf16Bytes<kOn>(hn::OrAnd(high, codes, Byte(0x80)), low, emit);
  }
};

// Without a wide lookup, x86 does better by way of f16, whose bits an E4M3 code
// has but for a factor, also where it is subnormal.
struct Fp8ByHalves : BlockDecoder<Instruction::kF32, 4> {
  Fp8ByHalves(const StoredBlock& block, int64_t column, int pass)
      : BlockDecoder(block, column, pass) {
    const FloatTag d;
    const float* scales = BlockDecoder::Scales();
    for (int64_t i = 0; i < kPanel - column; i += LaneCount())
      hn::Store(hn::Mul(hn::Load(d, scales + i), hn::Set(d, 256)), d,
                scales_ + i);
  }

  const float* Scales() const { return scales_; }

  // Stores each of a word's four bytes for all the lanes, and then the next.
  static void Reorder(uint32_t* codes, int64_t words, bool undo) {
    const hn::Rebind<uint8_t, FloatTag> narrow;
    const WordTag d;
    for (int64_t i = 0; i < words * kPanel; i += LaneCount()) {
      auto* bytes = reinterpret_cast<uint8_t*>(codes + i);
      Words stored = undo ? hn::Zero(d) : hn::Load(d, codes + i);
      HWY_UNROLL(4)
      for (int weight = 0; weight < 4; ++weight) {
        const int shift = 8 * (weight / 2 + weight % 2 * 2);
        uint8_t* run = bytes + weight * LaneCount();
        if (undo) {
          stored = hn::Or(stored,
                          hn::ShiftLeftSame(
                              hn::PromoteTo(d, hn::LoadU(narrow, run)), shift));
        } else {
          hn::StoreU(hn::TruncateTo(narrow, hn::ShiftRightSame(stored, shift)),
                     narrow, run);
        }
      }
      if (undo) hn::Store(stored, d, codes + i);
    }
  }

  template <typename Emit>
  HWY_INLINE void Decode(Bytes /*tables*/, int64_t word, int64_t column,
                         const Emit& emit) const {
    const Int16Tag d;
    const hn::Rebind<int8_t, Int16Tag> narrow;
    const hn::Half<Int16Tag> half;
    const auto widen = [](auto bits) MOE_VECTOR_LAMBDA {
      return AsWords(hn::PromoteTo(
          FloatTag(),
          hn::BitCast(hn::Rebind<hwy::float16_t, FloatTag>(), bits)));
    };
    const auto* codes =
        reinterpret_cast<const int8_t*>(parts().codes + word * kPanel + column);
    HWY_UNROLL(2)
    for (int64_t pair = 0; pair < 2; ++pair) {
      // The exponent's top bit has a copy of the sign. Adding one flips it for
      // NaN alone, which is the one code that must have it set.
      const Shorts shifted = hn::ShiftLeft<7>(
          hn::PromoteTo(d, hn::LoadU(narrow, codes + pair * 2 * LaneCount())));
      const Shorts halves = hn::Xor(
          shifted,
          hn::And(hn::Add(shifted, hn::Set(d, 0x80)), hn::Set(d, 0x4000)));
      emit(widen(hn::LowerHalf(half, halves)));
      emit(widen(hn::UpperHalf(half, halves)));
    }
  }

 private:
  HWY_ALIGN float scales_[kPanel];
};

void OfferFp8(std::vector<Kernel>& kernels) {
  ForEachFloatInstruction([&](auto instruction) {
    if constexpr (kIsAvx && !kHasWideLookup) {
      kernels.push_back(DecodingKernel<Fp8ByHalves>());
      kernels.back().reorder = Fp8ByHalves::Reorder;
    } else {
      kernels.push_back(DecodingKernel<Fp8Decoder<instruction>>());
    }
  });
}

}  // namespace
}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe {
namespace {

constexpr auto kImport = ImportScaled<kFp8Order, 4>;

void Encode(std::span<float> values, BlockParts<uint32_t> block) {
  const float scale = LargestMagnitude(values) / E4M3::ToFloat(0x7E);
  const float factor = Reciprocal(scale);
  PackCodes<8>(std::ssize(values), block.codes,
               [&](int64_t i) { return E4M3::FromFloat(values[i] * factor); });
  kImport(1, std::ssize(values), block.codes, &scale, block, 0);
}

MOE_REGISTER_FORMAT({
    .name = "fp8",
    .geometry = {.granule = 4, .code_bits = 8, .header_words = 1},
    .decode = DecodeBlock<Fp8Layout, 4>,
    .encode = Encode,
    .import = kImport,
});
MOE_REGISTER_KERNELS("fp8", OfferFp8);

}  // namespace
}  // namespace moe
#endif  // HWY_ONCE
