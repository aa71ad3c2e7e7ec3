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

void OfferFp8(std::vector<Kernel>& kernels) {
  ForEachFloatInstruction([&](auto instruction) {
    kernels.push_back(DecodingKernel<Fp8Decoder<instruction>>());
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
