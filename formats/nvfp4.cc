// nvfp4: an E2M1 nibble for each weight, an E4M3 scale for each 16, and an f32
// scale for a block.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "formats/published.h"
#include "moe/formats/nvfp4_layout.h"
#include "moe/simd/quantize.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "formats/nvfp4.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "formats/float_steps-inl.h"
#include "moe/kernels/decoding-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

alignas(16) constexpr auto kHigh = Bf16Bytes<16>(24, E2M1::ToFloat);
alignas(16) constexpr auto kLow = Bf16Bytes<16>(16, E2M1::ToFloat);

static_assert(Nvfp4Layout::kGeometry.block_weights * kPanel <=
              Kernel::kScratchWords);

// E4M3::ToFloat of each word's lowest byte.
HWY_INLINE Floats FromE4M3(Words codes) {
  const FloatTag d;
  const IntTag di;
  const Ints magnitude = hn::And(hn::BitCast(di, codes), hn::Set(di, 0x7F));
  const Ints normal = hn::Add(hn::ShiftLeft<E4M3::kDroppedBits>(magnitude),
                              hn::Set(di, E4M3::kRebias));
  const Floats subnormal =
      hn::Mul(hn::ConvertTo(d, magnitude), hn::Set(d, E4M3::kSubnormalStep));
  const Ints finite =
      hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, E4M3::kSubnormals)),
                     hn::BitCast(di, subnormal), normal);
  const Ints value = hn::IfThenElse(hn::Eq(magnitude, hn::Set(di, 0x7F)),
                                    hn::Set(di, 0x7FC00000), finite);
  return hn::CopySignToAbs(hn::BitCast(d, value),
                           hn::BitCast(d, hn::ShiftLeft<24>(codes)));
}

// A code times its group's scale has six significant bits, which bf16 holds.
template <Instruction kOn>
struct Nvfp4Decoder : BlockDecoder<kOn, 8, Nvfp4Layout::kGroup / 8> {
  using Nvfp4Decoder::BlockDecoder::BlockDecoder;

  HWY_INLINE Bytes TablesOf(int64_t group, int64_t column) const {
    return AsBytes(FromE4M3(hn::ShiftRightSame(
        this->Side(group >> 2, column), 8 * static_cast<int>(group & 3))));
  }

  template <typename Emit>
  HWY_INLINE void Decode(Bytes scales, int64_t word, int64_t column,
                         const Emit& emit) const {
    const FloatTag d;
    const auto scaled = [&](Words value) MOE_VECTOR_LAMBDA {
      return hn::Mul(hn::BitCast(d, value), hn::BitCast(d, scales));
    };
    const auto emit_pair = [&](Words pair) MOE_VECTOR_LAMBDA {
      EmitFloats<kOn>(scaled(hn::ShiftLeft<16>(pair)),
                      scaled(hn::And(pair, hn::Set(WordTag(), 0xFFFF0000U))),
                      emit);
    };
    const auto emit_four = [&](Bytes nibbles) MOE_VECTOR_LAMBDA {
      EmitBf16Bytes<Instruction::kBF16Dot>(Lookup16(kHigh.data(), nibbles),
                                           Lookup16(kLow.data(), nibbles),
                                           emit_pair);
    };
    const Bytes codes = AsBytes(this->Codes(word, column));
    emit_four(codes);
    emit_four(HighNibbles(codes));
  }
};

void OfferNvfp4(std::vector<Kernel>& kernels) {
  ForEachFloatInstruction([&](auto instruction) {
    kernels.push_back(DecodingKernel<Nvfp4Decoder<instruction>>());
  });
}

}  // namespace
}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe {
namespace {

void Decode(Block block, std::span<float> values) {
  for (unsigned first = 0; first < values.size(); first += Nvfp4Layout::kRun)
    Nvfp4Layout::DecodeRun(block, first, &values[first]);
}

// The largest weight of a group gets about the largest code, and that of the
// block the largest scale too.
void Encode(std::span<float> values, BlockParts<uint32_t> block) {
  constexpr int kGroup = Nvfp4Layout::kGroup;
  constexpr float kLargestCode = E2M1::ToFloat(7);
  const float scale =
      LargestMagnitude(values) / (kLargestCode * E4M3::ToFloat(0x7E));
  uint8_t group_scales[kLongestBlock / kGroup];
  for (size_t group = 0; group < values.size() / kGroup; ++group) {
    const std::span<float> members = values.subspan(group * kGroup, kGroup);
    group_scales[group] = static_cast<uint8_t>(E4M3::FromFloat(
        LargestMagnitude(members) * Reciprocal(scale * kLargestCode)));
    const float factor = Reciprocal(scale * E4M3::ToFloat(group_scales[group]));
    for (float& value : members) value *= factor;
  }
  PackCodes<4>(std::ssize(values), block.codes,
               [&](int64_t i) { return E2M1::FromFloat(values[i]); });
  ImportNvfp4(std::ssize(values), block.codes, group_scales, scale,
              block.header);
}

MOE_REGISTER_FORMAT({
    .name = "nvfp4",
    .geometry = Nvfp4Layout::kGeometry,
    .decode = Decode,
    .encode = Encode,
});
MOE_REGISTER_KERNELS("nvfp4", OfferNvfp4);

}  // namespace
}  // namespace moe
#endif  // HWY_ONCE
