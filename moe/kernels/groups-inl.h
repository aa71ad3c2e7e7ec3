// Makes a kernel for 4-bit codes whose scale changes every few steps, on a CPU
// that looks up only 16 bytes. One table decodes every nibble. The sum over a
// group of steps is then scaled, and added to a total in memory.
//
// With kBytePairs a group's sum has only 16 bits. It wraps around, and starts
// from a note of the input that cancels the table's offset, so only its true
// value must fit. The format's quantiser sees to that, whatever the weights.
//
// A `Groups` class has:
//   kInstruction, kSteps in a group, kTable, and kNotes words for each group,
//   the first of which starts its sums;
//   StoreFactors(side, factors), which turns a vector of side words into a
//   vector for each of their kGroupsInSideWord groups, a line apart;
//   TotalTag, and Add(sum, factor, notes, total).

#if defined(MOE_KERNELS_GROUPS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOE_KERNELS_GROUPS_INL_H_
#undef MOE_KERNELS_GROUPS_INL_H_
#else
#define MOE_KERNELS_GROUPS_INL_H_
#endif

#include <cstdint>

#include "moe/kernels/bytes-inl.h"
#include "moe/kernels/kernel.h"
#include "moe/kernels/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {

// Where a tile gets its weights. The first of several keeps them for the rest.
enum class Source : uint8_t { kCodes, kCodesToKeep, kKept };

// Decoding needs registers of its own.
inline constexpr int kMostDecodingRows = 4;

// Step `step` of a strip's codes: the low nibbles of a word, then its high
// ones.
HWY_INLINE Bytes NibblesAt(const uint32_t* codes, int64_t step,
                           int64_t column) {
  const Bytes pairs =
      AsBytes(hn::Load(WordTag(), codes + (step >> 1) * StripWidth() + column));
  return (step & 1) == 0 ? pairs : HighNibbles(pairs);
}

// The prefetches in a group's time. One tile fetches all the weights, and two
// or more share that.
template <typename Groups>
constexpr uint32_t LinesInTick(Source source) {
  const int lines =
      Groups::kSteps / 2 * kTileVectors * hn::MaxLanes(FloatTag()) / 16;
  return (source == Source::kCodes ? lines : lines / 2) + 1;
}

// `scratch` has each group's factors, and from kKeptWeights on any weights.
inline constexpr int64_t kKeptWeights = kLongestBlock / 16 * kPanel;

template <typename Groups, int kRows, Source kSource>
HWY_NOINLINE void MultiplyGroups(const uint32_t* codes,
                                 const BlockProduct& product, int64_t first,
                                 uint32_t* scratch) {
  using TotalTag = typename Groups::TotalTag;
  constexpr int kSteps = Groups::kSteps;
  const WordTag d;
  const TotalTag dt;
  HWY_ALIGN hn::TFromD<TotalTag> totals[kRows * kTileVectors * kMostLanes];
  const auto total_at = [&](int row, int vector) MOE_VECTOR_LAMBDA {
    return totals + (row * kTileVectors + vector) * LaneCount();
  };
  const uint32_t* rows[kRows];
  HWY_UNROLL(6)
  for (int row = 0; row < kRows; ++row) {
    rows[row] = product.inputs[first + row];
    HWY_UNROLL(4)
    for (int vector = 0; vector < kTileVectors; ++vector)
      hn::Store(hn::Zero(dt), dt, total_at(row, vector));
  }
  const uint32_t* factors = scratch;
  uint32_t* kept = scratch + kKeptWeights;
  const auto fetch = [&](int step, int vector,
                         const auto& decode) MOE_VECTOR_LAMBDA {
    uint32_t* place = kept + step * StripWidth() + vector * LaneCount();
    if (kSource == Source::kKept) return hn::Load(d, place);
    const Words words = AsWords(decode());
    if (kSource == Source::kCodesToKeep) hn::Store(words, d, place);
    return words;
  };

  Prefetcher prefetcher = *product.prefetcher;
  int64_t word = product.word;
  int64_t note = product.notes + kInputBlockWords;
  for (const int64_t end = word + product.steps; word < end; word += kSteps,
                     note += Groups::kNotes, codes += kSteps / 2 * StripWidth(),
                     kept += kSteps * StripWidth(), factors += StripWidth()) {
    prefetcher.Tick<LinesInTick<Groups>(kSource)>();
    WithTile<kRows, kTileVectors>(
        hn::Zero(IntTag()), [&](const auto& for_each_sum) MOE_VECTOR_LAMBDA {
          if constexpr (!kSignedWeights) {
            for_each_sum(
                [&](int row, int /*vector*/, Ints& sum) MOE_VECTOR_LAMBDA {
                  sum = hn::BitCast(IntTag(), Broadcast(rows[row] + note));
                });
          }
          // Calls apply(row, vector, sum, words) with load(vector)'s words.
          const auto across = [&](const auto& load,
                                  const auto& apply) MOE_VECTOR_LAMBDA {
            const Words w0 = load(0), w1 = load(1);
            const Words w2 = kTileVectors > 2 ? load(2) : w0;
            const Words w3 = kTileVectors > 2 ? load(3) : w0;
            for_each_sum([&](int row, int vector, Ints& sum) MOE_VECTOR_LAMBDA {
              apply(row, vector, sum,
                    vector < 2 ? (vector == 0 ? w0 : w1)
                               : (vector == 2 ? w2 : w3));
            });
            // Or the compiler loads far ahead, and spills the sums.
            asm volatile("" ::: "memory");
          };
          HWY_UNROLL(8)
          for (int step = 0; step < kSteps; ++step) {
            across(
                [&](int vector) MOE_VECTOR_LAMBDA {
                  return fetch(step, vector, [&]() MOE_VECTOR_LAMBDA {
                    return Lookup16(
                        Groups::kTable.data(),
                        NibblesAt(codes, step, vector * LaneCount()));
                  });
                },
                [&](int row, int /*vector*/, Ints& sum, Words weights)
                    MOE_VECTOR_LAMBDA {
                      sum = MultiplyAdd<Groups::kInstruction>(
                          weights, Broadcast(rows[row] + word + step), sum);
                    });
          }
          across(
              [&](int vector) MOE_VECTOR_LAMBDA {
                return hn::Load(d, factors + vector * LaneCount());
              },
              [&](int row, int vector, Ints& sum, Words factor)
                  MOE_VECTOR_LAMBDA {
                    hn::Store(Groups::Add(sum, factor, rows[row] + note,
                                          hn::Load(dt, total_at(row, vector))),
                              dt, total_at(row, vector));
                  });
        });
  }
  *product.prefetcher = prefetcher;

  RunTile<TotalTag, kRows, kTileVectors>(
      product, first, [&](const auto& for_each_sum) MOE_VECTOR_LAMBDA {
        for_each_sum([&](int row, int vector, auto& sum) MOE_VECTOR_LAMBDA {
          sum = hn::Load(dt, total_at(row, vector));
        });
      });
}

template <typename Groups>
void MultiplyByGroups(const StoredBlock& block, BlockProduct product,
                      uint32_t* scratch) {
  const int64_t rows = product.rows;
  // Leaves the later tiles at least two rows each.
  const int64_t decoding = rows == kMostDecodingRows + 1
                               ? kMostDecodingRows - 1
                               : std::min<int64_t>(rows, kMostDecodingRows);
  const int64_t ticks = kPanel / StripWidth() * product.steps / Groups::kSteps;
  if (rows == decoding) {
    product.prefetcher->Pace<LinesInTick<Groups>(Source::kCodes)>(
        product.prefetch_bytes, ticks);
  } else {
    product.prefetcher->Pace<LinesInTick<Groups>(Source::kKept)>(
        product.prefetch_bytes,
        ticks * (1 + CeilDiv(rows - decoding, kTileRows)));
  }
  const int64_t side_words =
      block.words - block.code_words - block.header_words;
  for (; product.column < kPanel; product.column += StripWidth()) {
    const Block parts = block.At(product.column);
    if (block.header_words > 0)
      product.column_scales = reinterpret_cast<const float*>(parts.header);
    for (int64_t word = 0; word < side_words; ++word) {
      for (int64_t lane = 0; lane < StripWidth(); lane += LaneCount()) {
        Groups::StoreFactors(
            hn::Load(WordTag(), parts.side + word * StripWidth() + lane),
            scratch + word * Groups::kGroupsInSideWord * StripWidth() + lane);
      }
    }
    TileObserver* const observer =
        product.column + StripWidth() == kPanel ? product.observer : nullptr;
    Observed(observer, 0, decoding, [&] {
      if (rows == decoding) {
        return WithRowCount<1, kMostDecodingRows>(rows, [&](auto count) {
          MultiplyGroups<Groups, count, Source::kCodes>(parts.codes, product, 0,
                                                        scratch);
        });
      }
      WithRowCount<kMostDecodingRows - 1, kMostDecodingRows>(
          decoding, [&](auto count) {
            MultiplyGroups<Groups, count, Source::kCodesToKeep>(
                parts.codes, product, 0, scratch);
          });
    });
    if (rows == decoding) continue;
    ForEachTileOfRows(
        rows - decoding, kTileRows, [&](int64_t first, int64_t tile_rows) {
          Observed(observer, decoding + first, tile_rows, [&] {
            WithRowCount<2, kTileRows>(tile_rows, [&](auto count) {
              MultiplyGroups<Groups, count, Source::kKept>(
                  parts.codes, product, decoding + first, scratch);
            });
          });
        });
  }
}

// Stores value(parts, step, byte) as weight weight_at(step, byte), for
// an Expansion whose bounds are whole groups.
template <typename WeightAt, typename Value>
HWY_INLINE void ExpandSteps(const StoredBlock& block, const Expansion& shared,
                            const WeightAt& weight_at, const Value& value) {
  const auto [first, end, lines] = shared;
  for (int64_t column = 0; column < kPanel; column += LaneCount()) {
    const Block parts = block.At(column);
    for (int64_t step = first / 4; step < end / 4; ++step) {
      HWY_UNROLL(4)
      for (int byte = 0; byte < 4; ++byte) {
        StoreFloats(value(parts, step, byte), lines.type, lines.data,
                    (weight_at(step, byte) - first) * kPanel + column,
                    LaneCount());
      }
    }
  }
}

// Quantisers work on one step at a time, which keeps its four bytes apart.
using StepTag = hn::Full128<float>;
using StepIntTag = hn::Full128<int32_t>;
using StepByteTag = hn::Full128<int8_t>;

// The bytes of four steps of values times `factor`. Each step's integers are
// also given to seen(step, integers).
template <typename Seen>
HWY_INLINE hn::Vec<StepByteTag> RoundFourSteps(const float* values,
                                               float factor, const Seen& seen) {
  const hn::Full128<int16_t> halves;
  const auto round = [&](int step) MOE_VECTOR_LAMBDA {
    const auto integers =
        hn::NearestInt(hn::Mul(hn::Load(StepTag(), values + int64_t{4} * step),
                               hn::Set(StepTag(), factor)));
    seen(step, integers);
    return integers;
  };
  const auto q0 = round(0), q1 = round(1), q2 = round(2), q3 = round(3);
  return hn::OrderedDemote2To(StepByteTag(),
                              hn::OrderedDemote2To(halves, q0, q1),
                              hn::OrderedDemote2To(halves, q2, q3));
}

// The note that starts a sum, given what the inputs of each of its halves add
// up to.
template <Instruction kInstruction>
HWY_INLINE uint32_t StartingNote(int32_t offset, int32_t low, int32_t high) {
  const auto start = [&](int32_t sum) {
    return 0U - static_cast<uint32_t>(offset) * static_cast<uint32_t>(sum);
  };
  if (kInstruction != Instruction::kBytePairs) return start(low) + start(high);
  return (start(low) & 0xFFFF) | start(high) << 16;
}

// Calls body(InstructionTag) for each instruction that can sum a group.
template <typename Body>
void ForEachGroupInstruction(const Body& body) {
  using enum Instruction;
  ForEachBuilt<kWidenedBytes, kBytePairs, kByteDot>(body);
}

template <typename Groups>
Kernel GroupKernel() {
  return {.instruction = Groups::kInstruction,
          .line = StripWidth(),
          .quantizer = {Groups::Quantize,
                        kInputBlockWords + kLongestBlock / 4 / Groups::kSteps *
                                               Groups::kNotes},
          .multiply = MultiplyByGroups<Groups>,
          .most_streamed_rows = kMostDecodingRows,
          .streaming_lead = kStreamingLead,
          .expand = Groups::Expand};
}

}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // MOE_KERNELS_GROUPS_INL_H_
