// int8: a byte for each rotated weight, and a scale for each 512.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <vector>

#include "moe/formats/block_layout.h"
#include "moe/simd/quantize.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "formats/int8.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "moe/kernels/decoding-inl.h"
#include "moe/kernels/groups-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

// Only for the backward pass: the codes need no decoding to be multiplied.
struct Int8Decoder : BlockDecoder<Instruction::kByteDot, 4> {
  using BlockDecoder::BlockDecoder;

  template <typename Emit>
  HWY_INLINE void Decode(Bytes /*tables*/, int64_t word, int64_t column,
                         const Emit& emit) const {
    emit(Codes(word, column));
  }
};

void FlipSigns(uint32_t* codes, int64_t words, bool /*undo*/) {
  for (int64_t i = 0; i < words * StripWidth(); ++i)
    codes[i] ^= 0x01010101U * kInt8Offset;
}

// kBytePairs adds two steps in 16 bits before it widens them. Its weights are
// unsigned, up to 255, and the instruction saturates, so two neighbouring
// inputs may add up to 128. Without their offset the weights are at most 128 in
// size, so the sizes of the four inputs of one sum may add up to 255. Rounding
// adds half a unit to each input.
constexpr float kMostInPair = 128 - 1;
constexpr float kMostInSum = 255 - 2;
constexpr int kPairRows = 4;
// Eight steps of a strip, and some for the scales.
constexpr uint32_t kLinesInTick =
    kTileVectors * hn::MaxLanes(FloatTag()) / 2 + 1;

[[maybe_unused]] void QuantizeForPairs(const float* values, int64_t count,
                                       uint32_t* codes, uint32_t* notes) {
  const StepTag d;
  auto largest = hn::Zero(d);
  for (int64_t i = 0; i < count; i += 8) {
    const auto share = [&](int64_t at) MOE_VECTOR_LAMBDA {
      return hn::Mul(hn::Load(d, values + at), hn::Set(d, 1 / kMostInPair));
    };
    const auto early = share(i), late = share(i + 4);
    const auto sizes = hn::Mul(hn::Add(hn::Abs(early), hn::Abs(late)),
                               hn::Set(d, kMostInPair / kMostInSum));
    largest = hn::Max(hn::Max(largest, hn::Add(sizes, hn::Reverse2(d, sizes))),
                      hn::Max(hn::Abs(hn::Add(early, hn::Reverse2(d, early))),
                              hn::Abs(hn::Add(late, hn::Reverse2(d, late)))));
  }
  // In this order, a NaN is kept.
  const float scale =
      std::max(LargestMagnitude({values, static_cast<size_t>(count)}) / 127,
               hn::ReduceMax(d, largest));
  reinterpret_cast<InputBlock*>(notes)->scale = scale;
  notes += kInputBlockWords;
  for (int64_t i = 0; i < count; i += 16) {
    auto sum = hn::Zero(StepIntTag());
    const auto bytes = RoundFourSteps(
        values + i, Reciprocal(scale),
        [&](int step, auto integers) MOE_VECTOR_LAMBDA {
          sum = step % 2 == 0 ? integers : hn::Add(sum, integers);
          if (step % 2 == 0) return;
          sum = hn::Add(sum, hn::Reverse2(StepIntTag(), sum));
          *notes++ = StartingNote<Instruction::kBytePairs>(
              kInt8Offset, hn::GetLane(sum), hn::ExtractLane(sum, 2));
        });
    hn::StoreU(bytes, StepByteTag(), reinterpret_cast<int8_t*>(codes) + i);
  }
}

template <Instruction kInstruction, int kRows>
HWY_NOINLINE void MultiplyPairsTile(const BlockProduct& product,
                                    int64_t first) {
  const WordTag d;
  const uint32_t* rows[kRows];
  const uint32_t* notes[kRows];
  HWY_UNROLL(4)
  for (int row = 0; row < kRows; ++row) {
    rows[row] = product.inputs[first + row] + product.word;
    notes[row] = product.inputs[first + row] + product.notes + kInputBlockWords;
  }
  RunTile<IntTag, kRows, kTileVectors>(
      product, first, [&](const auto& for_each_sum) MOE_VECTOR_LAMBDA {
        const uint32_t* weights = product.weights;
        const auto two_steps = [&](uint64_t pair) MOE_VECTOR_LAMBDA {
          for_each_sum([&](int row, int vector, Ints& sum) MOE_VECTOR_LAMBDA {
            Ints part = hn::BitCast(IntTag(), Broadcast(notes[row] + pair));
            HWY_UNROLL(2)
            for (int step = 0; step < 2; ++step) {
              part = MultiplyAdd<kInstruction>(
                  hn::Load(
                      d, weights + step * StripWidth() + vector * LaneCount()),
                  Broadcast(rows[row] + 2 * pair + step), part);
            }
            sum = InOrder(hn::Add(sum, WholeSum<kInstruction>(part)));
          });
          weights += 2 * StripWidth();
        };
        Prefetcher prefetcher = *product.prefetcher;
        const uint64_t pairs = product.steps / 2;
        for (uint64_t pair = 0; pair < pairs; pair += 4) {
          prefetcher.Tick<kLinesInTick>();
          two_steps(pair);
          two_steps(pair + 1);
          two_steps(pair + 2);
          two_steps(pair + 3);
        }
        *product.prefetcher = prefetcher;
      });
}

template <Instruction kInstruction>
void MultiplyPairs(const StoredBlock& block, BlockProduct product,
                   uint32_t* /*scratch*/) {
  product.prefetcher->Pace<kLinesInTick>(
      product.prefetch_bytes, kPanel / StripWidth() * product.steps / 8 *
                                  CeilDiv(product.rows, kPairRows));
  for (; product.column < kPanel; product.column += StripWidth()) {
    const Block parts = block.At(product.column);
    product.weights = parts.codes;
    product.column_scales = reinterpret_cast<const float*>(parts.header);
    const bool last = product.column + StripWidth() == kPanel;
    ForEachTileOfRows(
        product.rows, kPairRows, [&](int64_t first, int64_t count) {
          Observed(last ? product.observer : nullptr, first, count, [&] {
            WithRowCount<1, kPairRows>(count, [&](auto rows) {
              MultiplyPairsTile<kInstruction, rows>(product, first);
            });
          });
        });
  }
}

void OfferInt8(std::vector<Kernel>& kernels) {
  ForEachInstruction([&](auto instruction) {
    Kernel kernel = {.instruction = instruction,
                     .line = StripWidth(),
                     .reorder = kSignedWeights ? FlipSigns : nullptr,
                     .streaming_lead = kStreamingLead,
                     .expand = Expand<Int8Decoder>};
    if constexpr (instruction == Instruction::kBytePairs) {
      kernel.quantizer = {QuantizeForPairs,
                          kInputBlockWords + kLongestBlock / 8};
      kernel.multiply = MultiplyPairs<instruction>;
      kernel.most_streamed_rows = kPairRows;
      kernels.push_back(kernel);
    } else if constexpr (IsInteger(instruction)) {
      kernel.quantizer = WholeBlockQuantizer();
      kernel.multiply = MultiplyStored<instruction>;
      kernel.most_streamed_rows = kTileRows;
      kernels.push_back(kernel);
    }
  });
}

}  // namespace
}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe {
namespace {

void Encode(std::span<float> values, BlockParts<uint32_t> block) {
  Rotate(values);
  const float step = LargestMagnitude(values) / 127;
  *block.header = std::bit_cast<uint32_t>(step);
  RoundToInt8(values, step, reinterpret_cast<int8_t*>(block.codes));
  for (size_t i = 0; i < values.size() / 4; ++i)
    block.codes[i] ^= 0x01010101U * kInt8Offset;
}

void Decode(Block block, std::span<float> values) {
  DecodeBlock<Int8Layout, kShortestRotation>(block, values);
  RotateBack(values);
}

MOE_REGISTER_FORMAT({
    .name = "int8",
    .geometry = {.block_weights = kLongestRotation,
                 .granule = kShortestRotation,
                 .code_bits = 8,
                 .header_words = 1},
    .decode = Decode,
    .encode = Encode,
    .rotated = true,
});
MOE_REGISTER_KERNELS("int8", OfferInt8);

}  // namespace
}  // namespace moe
#endif  // HWY_ONCE
