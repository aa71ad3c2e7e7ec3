// Registers ggml's types as formats, with their kernels. They share this file
// so that their tiles are compiled once.

#include <cstdint>
#include <span>
#include <vector>

#include "formats/gguf/iq4_nl.h"
#include "formats/gguf/iq4_xs.h"
#include "formats/gguf/mxfp4_gguf.h"
#include "formats/gguf/q2_k.h"
#include "formats/gguf/q3_k.h"
#include "formats/gguf/q4_0.h"
#include "formats/gguf/q4_k.h"
#include "formats/gguf/q5_k.h"
#include "formats/gguf/q6_k.h"
#include "formats/gguf/q8_0.h"
#include "moe/formats/codebooks.h"
#include "moe/kernels/kernel.h"
#include "moe/simd/quantize.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "formats/gguf/formats.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "formats/gguf/decoder-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

template <const gguf::Scheme& kScheme>
void OfferScheme(std::vector<Kernel>& kernels) {
  ForEachGroupInstruction([&](auto instruction) {
    kernels.push_back(SchemeDecoder<kScheme, instruction>::MakeKernel());
  });
}

}  // namespace
}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe::gguf {
namespace {

template <const Scheme& kScheme>
constexpr FormatDefinition kDefinition = {
    .name = kScheme.type.format,
    .geometry = kScheme.type.geometry(),
    .decode = [](Block block,
                 std::span<float> values) { kScheme.Decode(block, values); },
    .encode = [](std::span<float> values,
                 BlockParts<uint32_t> block) { kScheme.Encode(values, block); },
};

template <const Scheme& kScheme>
void Offer(std::vector<Kernel>& kernels) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(OfferScheme<kScheme>)(kernels);
}

template <const Scheme&... kSchemes>
bool Register() {
  (RegisterGgmlType(kSchemes.type), ...);
  (RegisterKernels(kSchemes.type.format, Offer<kSchemes>), ...);
  return (RegisterFormat(kDefinition<kSchemes>) && ...);
}

[[maybe_unused]] const bool kRegistered =
    Register<kIq4Nl, kIq4Xs, kMxfp4, kQ2K, kQ3K, kQ40, kQ4K, kQ5K, kQ6K,
             kQ80>();

}  // namespace
}  // namespace moe::gguf
#endif  // HWY_ONCE
