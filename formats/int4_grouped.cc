// int4_grouped: a nibble n for n - 8, and a scale for each `scale_group`.

#include <cstdint>
#include <span>
#include <vector>

#include "formats/published.h"
#include "moe/formats/block_layout.h"
#include "moe/simd/quantize.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "formats/int4_grouped.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "moe/kernels/decoding-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

constexpr float ValueOf(int code) { return static_cast<float>(code - 8); }

alignas(16) constexpr auto kHigh = Bf16Bytes<16>(24, ValueOf);
alignas(16) constexpr auto kLow = Bf16Bytes<16>(16, ValueOf);

template <Instruction kOn>
struct GroupedDecoder : BlockDecoder<kOn, 8> {
  using BlockDecoder<kOn, 8>::BlockDecoder;

  template <typename Emit>
  HWY_INLINE void Decode(Bytes /*tables*/, int64_t word, int64_t column,
                         const Emit& emit) const {
    const Bytes low = AsBytes(this->Codes(word, column));
    const Bytes high = HighNibbles(low);
    EmitBf16Bytes<kOn>(Lookup16(kHigh.data(), low), Lookup16(kLow.data(), low),
                       emit);
    EmitBf16Bytes<kOn>(Lookup16(kHigh.data(), high),
                       Lookup16(kLow.data(), high), emit);
  }
};

void OfferInt4Grouped(std::vector<Kernel>& kernels) {
  ForEachFloatInstruction([&](auto instruction) {
    kernels.push_back(DecodingKernel<GroupedDecoder<instruction>>());
  });
}

}  // namespace
}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe {
namespace {

constexpr auto kImport = ImportScaled<kInt4GroupedOrder, 8>;

void Encode(std::span<float> values, BlockParts<uint32_t> block) {
  const float scale = LargestMagnitude(values) / 7;
  int8_t codes[kLongestBlock];
  RoundToInt8(values, scale, codes);
  PackCodes<4>(std::ssize(values), block.codes,
               [&](int64_t i) { return codes[i] + 8; });
  kImport(1, std::ssize(values), block.codes, &scale, block, 0);
}

MOE_REGISTER_FORMAT({
    .name = "int4_grouped",
    .geometry = {.granule = 8, .code_bits = 4, .header_words = 1},
    .decode = DecodeBlock<Int4GroupedLayout, 8>,
    .encode = Encode,
    .import = kImport,
    .published_zeros = 0x88,
});
MOE_REGISTER_KERNELS("int4_grouped", OfferInt4Grouped);

}  // namespace
}  // namespace moe
#endif  // HWY_ONCE
