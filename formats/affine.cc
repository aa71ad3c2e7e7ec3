// The affine formats of moe/formats/affine_layout.h. They share one decoder,
// which learns the codes' length at run time, so its tiles are compiled once.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <span>
#include <utility>
#include <vector>

#include "moe/formats/affine_layout.h"
#include "moe/simd/quantize.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "formats/affine.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "formats/float_steps-inl.h"
#include "moe/kernels/decoding-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

constexpr int kRun = AffineLayout::kRun;

// A block with its headers as floats.
struct AffineBlock : StoredBlock {
  HWY_INLINE AffineBlock(const StoredBlock& block, AffineLayout layout)
      : StoredBlock(block), bits(layout.bits) {
    const FloatTag d;
    const WordTag dw;
    const auto half = [&](Words word) MOE_VECTOR_LAMBDA {
      return hn::PromoteTo(
          d,
          hn::BitCast(hn::Rebind<hwy::float16_t, FloatTag>(),
                      hn::TruncateTo(hn::Rebind<uint16_t, FloatTag>(), word)));
    };
    for (int64_t i = 0; i < kPanel; i += LaneCount()) {
      const Words word = hn::Load(dw, start + i);
      Floats scale = hn::BitCast(d, hn::ShiftLeft<16>(word));
      Floats offset = hn::BitCast(d, hn::And(word, hn::Set(dw, 0xFFFF0000U)));
      if (layout.header == AffineHeader::kF16Pair) {
        scale = half(word);
        offset = half(hn::ShiftRight<16>(word));
      } else if (layout.header == AffineHeader::kZeroPoint) {
        const Words low = hn::Set(dw, AffineLayout::kZeroPointBits);
        scale = hn::BitCast(d, hn::AndNot(low, word));
        offset = hn::Mul(
            hn::Neg(scale),
            hn::ConvertTo(d, hn::BitCast(IntTag(), hn::And(word, low))));
      }
      hn::Store(scale, d, scales + i);
      hn::Store(offset, d, offsets + i);
    }
  }

  int bits;
  HWY_ALIGN float scales[kPanel];
  HWY_ALIGN float offsets[kPanel];
};

// Calls visit(code, next code), as floats, for the pairs of run `run` of a
// vector of rows. Their codes start at `codes`.
template <typename Visit>
HWY_INLINE void ForEachPair(const uint32_t* codes, int bits, int64_t run,
                            const Visit& visit) {
  const WordTag d;
  const Words mask = hn::Set(d, (1U << bits) - 1);
  const int64_t four_codes = int64_t{4} * bits;
  HWY_UNROLL(2)
  for (int64_t half = 0; half < 2; ++half) {
    const int64_t start = (2 * run + half) * four_codes;
    const auto shift = static_cast<int>(start & 31);
    // If four codes lie in one word, this only rotates it.
    Words window = hn::Or(
        hn::ShiftRightSame(hn::Load(d, codes + (start >> 5) * kPanel), shift),
        hn::ShiftLeftSame(
            hn::Load(d, codes + ((start + four_codes - 1) >> 5) * kPanel),
            -shift & 31));
    const auto next = [&]() MOE_VECTOR_LAMBDA {
      const Words code = hn::And(window, mask);
      window = hn::ShiftRightSame(window, bits);
      return hn::ConvertTo(FloatTag(), hn::BitCast(IntTag(), code));
    };
    HWY_UNROLL(2)
    for (int pair = 0; pair < 2; ++pair) {
      const Floats first = next();
      visit(first, next());
    }
  }
}

// Gives the codes themselves, which bf16 holds. What it is asked for as a word
// is a run.
template <Instruction kOn>
class AffineDecoder : public BlockDecoder<kOn, kRun> {
 public:
  AffineDecoder(const StoredBlock& block, int64_t column, int pass)
      : AffineDecoder::BlockDecoder(block, column, pass),
        scales_(static_cast<const AffineBlock&>(block).scales + column),
        bits_(static_cast<const AffineBlock&>(block).bits) {}

  const float* Scales() const { return scales_; }

  template <typename Emit>
  HWY_INLINE void Decode(Bytes /*tables*/, int64_t run, int64_t column,
                         const Emit& emit) const {
    ForEachPair(this->parts().codes + column, bits_, run,
                [&](Floats first, Floats second) MOE_VECTOR_LAMBDA {
                  EmitFloats<kOn>(first, second, emit);
                });
  }

 private:
  const float* scales_;
  int bits_;
};

// An offset multiplies the sum of its block's inputs, so it costs nothing for
// each weight.
template <Instruction kOn>
HWY_INLINE void AddOffsets(const float* offsets, const BlockProduct& product) {
  constexpr DType kType = kOn == Instruction::kF32 ? DType::kF32 : DType::kBF16;
  const FloatTag d;
  const int64_t count = product.steps * ValuesPerWord(kOn);
  const bool accumulate = product.accumulate;
  for (int64_t row = 0; row < product.rows; ++row) {
    const uint32_t* inputs = product.inputs[row] + product.word;
    Floats sum = hn::Zero(d);
    ForEachVector(count, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
      sum = hn::Add(sum, LoadFloats(kType, inputs, i, lanes));
    });
    sum = hn::SumOfLanes(d, sum);
    float* const sums = product.sums[row];
    for (int64_t i = 0; i < kPanel; i += LaneCount()) {
      const Floats before = accumulate ? hn::LoadU(d, sums + i) : hn::Zero(d);
      hn::StoreU(hn::MulAdd(hn::Load(d, offsets + i), sum, before), d,
                 sums + i);
    }
  }
}

template <Instruction kOn>
HWY_NOINLINE void MultiplyAffine(AffineLayout layout, const StoredBlock& stored,
                                 BlockProduct& product, uint32_t* scratch) {
  AffineBlock block(stored, layout);
  block.code_words = product.steps * ValuesPerWord(kOn) / kRun;
  block.words = block.header_words + block.code_words;
  AddOffsets<kOn>(block.offsets, product);
  product.accumulate = true;
  DecodeAndMultiply<AffineDecoder<kOn>>(block, product, scratch);
}

HWY_NOINLINE void ExpandAffine(AffineLayout layout, const StoredBlock& stored,
                               const Expansion& shared) {
  const FloatTag d;
  const AffineBlock block(stored, layout);
  const auto [first, end, lines] = shared;
  for (int64_t column = 0; column < kPanel; column += LaneCount()) {
    const Floats scale = hn::Load(d, block.scales + column);
    const Floats offset = hn::Load(d, block.offsets + column);
    int64_t at = column;
    const auto store = [&](Floats code) MOE_VECTOR_LAMBDA {
      StoreFloats(hn::MulAdd(code, scale, offset), lines.type, lines.data, at,
                  LaneCount());
      at += kPanel;
    };
    for (int64_t run = first / kRun; run < end / kRun; ++run) {
      ForEachPair(block.At(column).codes, layout.bits, run,
                  [&](Floats code, Floats next) MOE_VECTOR_LAMBDA {
                    store(code);
                    store(next);
                  });
    }
  }
}

template <size_t kIndex, Instruction kOn>
void MultiplyFormat(const StoredBlock& block, BlockProduct product,
                    uint32_t* scratch) {
  MultiplyAffine<kOn>(kAffineFormats[kIndex].layout, block, product, scratch);
}

template <size_t kIndex>
void ExpandFormat(const StoredBlock& block, const Expansion& to) {
  ExpandAffine(kAffineFormats[kIndex].layout, block, to);
}

template <size_t kIndex>
void OfferFormat(std::vector<Kernel>& kernels) {
  ForEachFloatInstruction([&](auto instruction) {
    kernels.push_back({.instruction = instruction,
                       .multiply = MultiplyFormat<kIndex, instruction>,
                       .expand = ExpandFormat<kIndex>});
  });
}

}  // namespace
}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe {
namespace {

void Decode(AffineLayout layout, Block block, std::span<float> values) {
  for (unsigned first = 0; first < values.size(); first += AffineLayout::kRun)
    layout.DecodeRun(block, first, &values[first]);
}

// The codes span the block's extremes, and zero.
void Encode(AffineLayout layout, std::span<const float> values,
            BlockParts<uint32_t> block) {
  const auto largest = static_cast<float>(layout.largest_code());
  // 0 for NaN.
  const auto nearest_code = [&](float value) {
    return static_cast<uint32_t>(
        std::min(std::max(0.0F, value + 0.5F), largest));
  };
  const float low = std::min(std::ranges::min(values), 0.0F);
  const float high = std::max(std::ranges::max(values), 0.0F);
  const float step =
      std::isfinite(LargestMagnitude(values)) ? (high - low) / largest : NAN;
  *block.header = layout.header == AffineHeader::kZeroPoint
                      ? AffineLayout::WithZeroPoint(
                            step, nearest_code(-low * Reciprocal(step)))
                      : layout.Pair({step, low});
  const auto [scale, offset] = layout.LineOf(*block.header);
  const float factor = Reciprocal(scale);
  auto* bytes = reinterpret_cast<uint8_t*>(block.codes);
  for (size_t first = 0; first < values.size(); first += AffineLayout::kRun) {
    uint64_t run = 0;
    for (int i = 0; i < AffineLayout::kRun; ++i) {
      run |= uint64_t{nearest_code((values[first + i] - offset) * factor)}
             << i * layout.bits;
    }
    for (int i = 0; i < layout.bits; ++i)
      *bytes++ = static_cast<uint8_t>(run >> 8 * i);
  }
}

template <size_t kIndex>
constexpr FormatDefinition kDefinition = {
    .name = kAffineFormats[kIndex].name,
    .geometry = {.granule = AffineLayout::kRun,
                 .code_bits = kAffineFormats[kIndex].layout.bits,
                 .header_words = 1},
    .decode =
        [](Block block, std::span<float> values) {
          Decode(kAffineFormats[kIndex].layout, block, values);
        },
    .encode =
        [](std::span<float> values, BlockParts<uint32_t> block) {
          Encode(kAffineFormats[kIndex].layout, values, block);
        },
};

template <size_t kIndex>
void Offer(std::vector<Kernel>& kernels) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(OfferFormat<kIndex>)(kernels);
}

template <size_t... kIndices>
bool Register(std::index_sequence<kIndices...> /*unused*/) {
  (RegisterKernels(kAffineFormats[kIndices].name, Offer<kIndices>), ...);
  return (RegisterFormat(kDefinition<kIndices>) && ...);
}

[[maybe_unused]] const bool kRegistered =
    Register(std::make_index_sequence<std::size(kAffineFormats)>());

}  // namespace
}  // namespace moe
#endif  // HWY_ONCE
