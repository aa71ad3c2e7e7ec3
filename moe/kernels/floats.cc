// The kernels of f32, bf16 and f16.

#include <cstdint>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "moe/kernels/floats.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "moe/kernels/decoding-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

// Widening in the tile is nearly free, since it leaves the multipliers alone.
[[maybe_unused]] void MultiplyWidened(const StoredBlock& block,
                                      BlockProduct product, uint32_t* scratch) {
  product.widens_bf16 = true;
  MultiplyStored<Instruction::kF32>(block, product, scratch);
}

struct F16Decoder : BlockDecoder<Instruction::kF32, 2> {
  using BlockDecoder::BlockDecoder;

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

// The most rows whose tile covers a whole line.
constexpr int64_t MostRowsInOnePass() {
  const int64_t vectors = kPanel / hn::MaxLanes(FloatTag());
  if (vectors == kTileVectors) return kTileRows;
  return vectors == WideTileVectors(1) ? 1 : 0;
}

template <Instruction kInstruction>
Kernel StoredKernel() {
  return {.instruction = kInstruction,
          .multiply = MultiplyStored<kInstruction>,
          .most_streamed_rows = MostRowsInOnePass(),
          .streaming_lead = kStreamingLead};
}

void OfferF32(std::vector<Kernel>& kernels) {
  kernels.push_back(StoredKernel<Instruction::kF32>());
}

void OfferBf16(std::vector<Kernel>& kernels) {
  ForEachFloatInstruction([&](auto instruction) {
    kernels.push_back(StoredKernel<instruction>());
    if constexpr (instruction == Instruction::kF32)
      kernels.back().multiply = MultiplyWidened;
  });
}

void OfferF16(std::vector<Kernel>& kernels) {
  kernels.push_back(DecodingKernel<F16Decoder>());
}

}  // namespace
}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe {
namespace {

MOE_REGISTER_KERNELS("f32", OfferF32);
MOE_REGISTER_KERNELS("bf16", OfferBf16);
MOE_REGISTER_KERNELS("f16", OfferF16);

}  // namespace
}  // namespace moe
#endif  // HWY_ONCE
