// int4: a nibble for each rotated weight, one of sixteen tables for each 16
// weights, and a scale for each 512. int4_rounding.cc chooses them.

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "formats/int4_rounding.h"
#include "moe/formats/block_layout.h"
#include "moe/simd/quantize.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "formats/int4.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "moe/kernels/decoding-inl.h"
#include "moe/kernels/groups-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

// Each byte's low nibble is the table of the weights at that byte of the run.
HWY_INLINE Bytes TablesAt(const uint32_t* side, int64_t run) {
  return AsBytes(
      hn::ShiftRightSame(hn::Load(WordTag(), side + (run >> 1) * StripWidth()),
                         static_cast<int>(run & 1) * 4));
}

// A wide lookup holds the eight positive tables. An index's top bit, which the
// lookup ignores, asks for the negative.
alignas(64) constexpr auto kPositiveTables = ByteTable<128>([](int i) {
  return kInt4Codebook.Value(i / 64 * 8 + i / 16 % 4, i % 16) + kInt8Offset;
});
alignas(16) constexpr auto kTableStarts = ByteTable<16>([](int table) {
  return (table & 4) * 32 + table / 8 * 64 + table % 4 * 16;
});

template <Instruction kOn>
struct TableDecoder : BlockDecoder<kOn, 8, kInt4Run / 8> {
  using TableDecoder::BlockDecoder::BlockDecoder;

  HWY_INLINE Bytes TablesOf(int64_t run, int64_t column) const {
    return Lookup16(kTableStarts.data(),
                    TablesAt(this->parts().side + column, run));
  }

  template <typename Emit>
  HWY_INLINE void Decode(Bytes starts, int64_t word, int64_t column,
                         const Emit& emit) const {
    const auto negative = hn::RebindMask(
        ByteTag(), hn::IsNegative(hn::BitCast(Int8Tag(), starts)));
    const auto look_up = [&](Bytes nibbles) MOE_VECTOR_LAMBDA {
      const Bytes values = Lookup128(kPositiveTables.data(),
                                     hn::OrAnd(starts, nibbles, Byte(15)));
      return AsWords(hn::MaskedSubOr(values, negative, Byte(0), values));
    };
    const Bytes pairs = AsBytes(this->Codes(word, column));
    emit(look_up(pairs));
    emit(look_up(HighNibbles(pairs)));
  }
};

// Otherwise the weights that share a table are summed alone, on the base table,
// and then take its multiplier. So that a sum fits in 16 bits, the base is in
// coarser units, which changes a weight by a seventh of its rounding error.
constexpr float kCoarseUnit = 2.1911F;
constexpr int CoarseBase(int code) {
  const float units = kInt4Codebook.base[code] / kCoarseUnit;
  return static_cast<int>(units + (units < 0 ? -0.5F : 0.5F));
}

// Rounding adds half a unit to each of the 16 inputs of a sum.
constexpr int kMostInSum = 32767 / CoarseBase(15) - 8;

// 128 does not fit.
alignas(16) constexpr auto kMultipliers = ByteTable<16>([](int table) {
  return std::min<int>(kInt4Codebook.multipliers[table], 127);
});

template <Instruction kOn>
struct Int4Groups {
  using TotalTag = IntTag;
  static constexpr Instruction kInstruction = kOn;
  // A lane of sums holds one table's weights, or with kBytePairs two tables'.
  static constexpr int kTablesInGroup = kOn == Instruction::kBytePairs ? 2 : 1;
  static constexpr int kGroupsInRun = 4 / kTablesInGroup;
  static constexpr int kSteps = 4 * kTablesInGroup;
  static constexpr int kGroupsInSideWord = 2 * kGroupsInRun;
  static constexpr int kNotes = 1;
  static constexpr int kRunSteps = kInt4Run / 4;
  static constexpr int kOffset = kSignedWeights ? 0 : -CoarseBase(0);
  alignas(16) static constexpr auto kTable = ByteTable<16>([](int code) {
    return CoarseBase(code) + kOffset;
  });

  // The weight that the kernel has at a byte of a step. Each 16 weights give a
  // group `kTablesInGroup` steps, so inputs move only within 16 bytes.
  static constexpr int64_t WeightAt(int64_t step, int byte) {
    constexpr int kBytesOfTable = 4 / kTablesInGroup;
    const int64_t group = step % kRunSteps / kSteps;
    const int64_t table = group + byte / kBytesOfTable * kGroupsInRun;
    const int64_t member = step % kSteps * kBytesOfTable + byte % kBytesOfTable;
    return step / kRunSteps * kInt4Run + 4 * member + table;
  }

  template <bool kUndo>
  static HWY_INLINE void ReorderRun(uint32_t* codes) {
    const WordTag d;
    const auto shift_of = [](int64_t i) { return 8 * (i % 4) + (i & 4); };
    WithVectors<kInt4Run / 8>(
        hn::Zero(d), [&](const auto& for_each) MOE_VECTOR_LAMBDA {
          for_each([&](int word, Words& result) MOE_VECTOR_LAMBDA {
            HWY_UNROLL(8)
            for (int to = 8 * word; to < 8 * word + 8; ++to) {
              const int from = (kUndo ? kPlaces : kWeights)[to];
              const Words nibble = hn::ShiftRightSame(
                  hn::Load(d, codes + from / 8 * StripWidth()), shift_of(from));
              result =
                  hn::OrAnd(result, hn::ShiftLeftSame(nibble, shift_of(to)),
                            hn::Set(d, 15U << shift_of(to)));
            }
          });
          for_each([&](int word, Words& result) MOE_VECTOR_LAMBDA {
            hn::Store(result, d, codes + word * StripWidth());
          });
        });
  }

  static void Reorder(uint32_t* codes, int64_t words, bool undo) {
    for (int64_t word = 0; word < words; word += kInt4Run / 8) {
      for (int64_t column = 0; column < StripWidth(); column += LaneCount()) {
        uint32_t* run = codes + word * StripWidth() + column;
        undo ? ReorderRun<true>(run) : ReorderRun<false>(run);
      }
    }
  }

  static HWY_INLINE void StoreFactors(Words side, uint32_t* factors) {
    HWY_UNROLL(2)
    for (int run = 0; run < 2; ++run) {
      const Bytes tables =
          run == 0 ? AsBytes(side) : HighNibbles(AsBytes(side));
      const Words multipliers = AsWords(Lookup16(kMultipliers.data(), tables));
      HWY_UNROLL(4)
      for (int group = 0; group < kGroupsInRun;
           ++group, factors += StripWidth()) {
        const Shorts pairs = AsShorts(multipliers);
        hn::Store(kTablesInGroup == 1
                      ? AsWords(hn::And(SignedByte(multipliers, group),
                                        hn::Set(IntTag(), kFactorMask<kOn>)))
                      : AsWords(hn::ShiftRight<8>(
                            group == 0 ? hn::ShiftLeft<8>(pairs) : pairs)),
                  WordTag(), factors);
      }
    }
  }

  static HWY_INLINE Ints Add(Ints sum, Words factor, const uint32_t* /*notes*/,
                             Ints total) {
    return AddScaledPart<kOn>(sum, hn::BitCast(IntTag(), factor), total);
  }

  static void Quantize(const float* values, int64_t count, uint32_t* codes,
                       uint32_t* notes) {
    const StepTag d;
    auto largest = hn::Zero(d);
    for (int64_t first = 0; first < count; first += kInt4Run) {
      auto sizes = hn::Zero(d);
      for (int64_t i = first; i < first + kInt4Run; i += 4) {
        sizes = hn::Add(sizes, hn::Mul(hn::Abs(hn::Load(d, values + i)),
                                       hn::Set(d, 1.0F / kMostInSum)));
      }
      largest = hn::Max(largest, sizes);
    }
    // In this order, a NaN is kept.
    const float scale =
        std::max(LargestMagnitude({values, static_cast<size_t>(count)}) / 127,
                 hn::ReduceMax(d, largest));
    reinterpret_cast<InputBlock*>(notes)->scale = scale * (kCoarseUnit / 128);
    notes += kInputBlockWords;

    alignas(16) static constexpr auto kOrder = ByteTable<16>([](int i) {
      return WeightAt(i / 4 / kTablesInGroup * kSteps + i / 4 % kTablesInGroup,
                      i % 4);
    });
    const hn::Full128<uint8_t> order;
    for (int64_t first = 0; first < count;
         first += kInt4Run, codes += kRunSteps) {
      auto sum = hn::Zero(StepIntTag());
      for (int64_t piece = 0; piece < 4; ++piece) {
        const auto bytes = RoundFourSteps(
            values + first + 16 * piece, Reciprocal(scale),
            [&](int /*step*/, auto integers)
                MOE_VECTOR_LAMBDA { sum = hn::Add(sum, integers); });
        alignas(16) uint32_t words[4];
        hn::Store(hn::TableLookupBytes(bytes, hn::Load(order, kOrder.data())),
                  order, reinterpret_cast<uint8_t*>(words));
        for (int64_t group = 0; group < kGroupsInRun; ++group) {
          std::copy_n(words + group * kTablesInGroup, kTablesInGroup,
                      codes + group * kSteps + piece * kTablesInGroup);
        }
      }
      alignas(16) int32_t sums[4];
      hn::Store(sum, StepIntTag(), sums);
      for (int group = 0; group < kGroupsInRun; ++group) {
        *notes++ = StartingNote<kOn>(kOffset, sums[group],
                                     kTablesInGroup == 2 ? sums[group | 2] : 0);
      }
    }
  }

  // The stored values, not the coarse ones.
  static void Expand(const StoredBlock& block, const Expansion& to) {
    const IntTag di;
    ExpandSteps(
        block, to, WeightAt,
        [&](Block parts, int64_t step, int byte) MOE_VECTOR_LAMBDA {
          Ints multiplier = SignedByte(
              AsWords(Lookup16(kMultipliers.data(),
                               TablesAt(parts.side, step / kRunSteps))),
              static_cast<int>(WeightAt(step, byte) % 4));
          multiplier = hn::Sub(
              multiplier,
              hn::VecFromMask(di, hn::Eq(multiplier, hn::Set(di, 127))));
          const Ints base =
              SignedByte(AsWords(Lookup16(kInt4Codebook.base,
                                          NibblesAt(parts.codes, step, 0))),
                         byte);
          return hn::Mul(hn::ConvertTo(FloatTag(),
                                       hn::ShiftRight<7>(hn::MulAdd(
                                           base, multiplier, hn::Set(di, 64)))),
                         hn::Load(FloatTag(), reinterpret_cast<const float*>(
                                                  parts.header)));
        });
  }

  // The weight at each of the kernel's places in a run, and the reverse.
  static constexpr auto kWeights = ByteTable<kInt4Run>(
      [](int place) { return WeightAt(place / 4, place % 4); });
  static constexpr auto kPlaces = ByteTable<kInt4Run>([](int weight) {
    return std::ranges::find(kWeights, weight) - kWeights.begin();
  });
};

void OfferInt4(std::vector<Kernel>& kernels) {
  ForEachGroupInstruction([&](auto instruction) {
    if constexpr (kHasWideLookup) {
      kernels.push_back(
          DecodingKernel<TableDecoder<instruction>>(WholeBlockQuantizer()));
    } else {
      kernels.push_back(GroupKernel<Int4Groups<instruction>>());
      kernels.back().reorder = Int4Groups<instruction>::Reorder;
    }
  });
}

}  // namespace
}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe {
namespace {

void Decode(Block block, std::span<float> values) {
  DecodeBlock<Int4Layout, kShortestRotation>(block, values);
  RotateBack(values);
}

MOE_REGISTER_FORMAT({
    .name = "int4",
    .geometry = {.block_weights = kLongestRotation,
                 .granule = kShortestRotation,
                 .code_bits = 4,
                 .header_words = 1,
                 .weights_per_side_word = 2 * kInt4Run},
    .decode = Decode,
    .encode_band = RoundToInt4,
    .rotated = true,
});
MOE_REGISTER_KERNELS("int4", OfferInt4);

}  // namespace
}  // namespace moe
#endif  // HWY_ONCE
