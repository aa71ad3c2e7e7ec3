// Makes a kernel from a vector decoder, whose words are multiplied like stored
// ones: one sum runs through a whole block. Few rows decode in registers, and
// many share one decoding, through memory.
//
// A decoder derives from BlockDecoder. For one vector of columns,
// TablesOf(run, column) is what a run of kRunWords code words has in common,
// and Decode(tables, word, column, emit) calls emit(words) for each step of a
// word.

#if defined(MOE_KERNELS_DECODING_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOE_KERNELS_DECODING_INL_H_
#undef MOE_KERNELS_DECODING_INL_H_
#else
#define MOE_KERNELS_DECODING_INL_H_
#endif

#include <cstdint>
#include <span>

#include "moe/formats/codebooks.h"
#include "moe/kernels/bytes-inl.h"
#include "moe/kernels/kernel.h"
#include "moe/kernels/tile-inl.h"
#include "moe/simd/quantize.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {

inline constexpr int kFusedTileRows = 4;

template <Instruction kOn, int kWeightsPerWord, int kWordsInRun = 1>
class BlockDecoder {
 public:
  static constexpr Instruction kInstruction = kOn;
  static constexpr int64_t kRunWords = kWordsInRun;
  static constexpr int64_t kStepsPerWord = kWeightsPerWord / ValuesPerWord(kOn);
  static constexpr bool kHasHighDigits = false;
  // A byte lookup runs on vector units that the multiplies leave idle.
  static constexpr int64_t kMostFusedRows =
      (IsInteger(kOn) ? 3 : 1) * kFusedTileRows;

  static HWY_INLINE HWY_LANES_CONSTEXPR int64_t Line() {
    return IsInteger(kOn) ? StripWidth() : kPanel;
  }

  // For the columns from `column`. A decoder that cannot give all of a block's
  // weights one scale takes several passes.
  BlockDecoder(const StoredBlock& block, int64_t column, int /*pass*/)
      : parts_(block.At(column)), scaled_(block.header_words > 0) {}

  static bool NeedsAnotherPass() { return false; }
  const float* Scales() const {
    return scaled_ ? reinterpret_cast<const float*>(parts_.header) : nullptr;
  }
  static HWY_INLINE Bytes TablesOf(int64_t /*run*/, int64_t /*column*/) {
    return Byte(0);
  }

 protected:
  Block parts() const { return parts_; }
  HWY_INLINE Words Side(int64_t word, int64_t column) const {
    return hn::Load(WordTag(), parts_.side + word * Line() + column);
  }
  HWY_INLINE Words Codes(int64_t word, int64_t column) const {
    return hn::Load(WordTag(), parts_.codes + word * Line() + column);
  }

 private:
  Block parts_;
  bool scaled_;
};

// Calls emit(step, vector, words) for code words `first` to `end`, with
// `vector` a constant.
template <int kVectors, typename Decoder, typename Emit>
HWY_INLINE void DecodeWords(const Decoder& decoder, int64_t first, int64_t end,
                            Prefetcher& shared_prefetcher, const Emit& emit) {
  Prefetcher prefetcher = shared_prefetcher;
  for (int64_t run = first / Decoder::kRunWords,
               runs = end / Decoder::kRunWords;
       run < runs; ++run) {
    WithVectors<kVectors>(Byte(0), [&](const auto& for_each) MOE_VECTOR_LAMBDA {
      for_each([&](int vector, Bytes& tables) MOE_VECTOR_LAMBDA {
        tables = decoder.TablesOf(run, vector * LaneCount());
      });
      const int64_t run_end = (run + 1) * Decoder::kRunWords;
      for (int64_t word = run * Decoder::kRunWords; word < run_end; ++word) {
        prefetcher.Tick();
        for_each([&](int vector, Bytes& tables) MOE_VECTOR_LAMBDA {
          int64_t step = word * Decoder::kStepsPerWord;
          decoder.Decode(tables, word, vector * LaneCount(),
                         [&](Words words) MOE_VECTOR_LAMBDA {
                           emit(step++, vector, words);
                         });
        });
      }
    });
  }
  shared_prefetcher = prefetcher;
}

template <typename Decoder, int kRows, int kVectors>
HWY_NOINLINE void DecodeAndMultiplyTile(const Decoder& decoder,
                                        int64_t code_words,
                                        const BlockProduct& product,
                                        int64_t first) {
  constexpr Instruction kInstruction = Decoder::kInstruction;
  const uint32_t* rows[kRows];
  HWY_UNROLL(4)
  for (int row = 0; row < kRows; ++row)
    rows[row] = product.inputs[first + row] + product.word;
  RunTile<SumTag<kInstruction>, kRows, kVectors>(
      product, first, [&](const auto& for_each_sum) MOE_VECTOR_LAMBDA {
        if constexpr (Decoder::kHasHighDigits) {
          StartByteSums<kInstruction>(
              product, first, for_each_sum,
              [&](int64_t step, int64_t column) MOE_VECTOR_LAMBDA {
                return decoder.DecodeStep(step, column);
              });
        } else if constexpr (IsInteger(kInstruction)) {
          StartByteSums<kInstruction>(product, first, for_each_sum, nullptr);
        }
        DecodeWords<kVectors>(
            decoder, 0, code_words, *product.prefetcher,
            [&](int64_t step, int decoded, Words words) MOE_VECTOR_LAMBDA {
              for_each_sum([&](int row, int vector, auto& sum)
                               MOE_VECTOR_LAMBDA {
                                 if (vector != decoded) return;
                                 sum = MultiplyAdd<kInstruction>(
                                     words, Broadcast(rows[row] + step), sum);
                               });
            });
      });
}

// Calls body(decoder) for each pass over each strip of `width` columns, with
// `product` set up for it.
template <typename Decoder, typename Body>
HWY_INLINE void ForEachPass(const StoredBlock& block, int64_t width,
                            BlockProduct& product, const Body& body) {
  const BlockProduct whole = product;
  product.columns = width;
  product.has_high_digits = Decoder::kHasHighDigits;
  for (product.column = 0; product.column < kPanel; product.column += width) {
    product.accumulate = whole.accumulate;
    product.prefetch_bytes = whole.prefetch_bytes * width / kPanel;
    for (int pass = 0;; ++pass) {
      const Decoder decoder(block, product.column, pass);
      const bool last =
          product.column + width == kPanel && !decoder.NeedsAnotherPass();
      product.observer = last ? whole.observer : nullptr;
      product.column_scales = decoder.Scales();
      body(decoder);
      if (!decoder.NeedsAnotherPass()) break;
      product.accumulate = true;
      product.prefetch_bytes = 0;
    }
  }
}

// Floats take one tile, so all of a block's tiles have the same width.
template <typename Decoder>
constexpr int FusedVectors(int64_t rows) {
  return IsInteger(Decoder::kInstruction) ? kTileVectors
                                          : WideTileVectors(rows);
}

template <typename Decoder>
void MultiplyInRegisters(const StoredBlock& block, BlockProduct product) {
  const int64_t rows = product.rows;
  ForEachPass<Decoder>(
      block, FusedVectors<Decoder>(rows) * LaneCount(), product,
      [&](const Decoder& decoder) {
        product.prefetcher->Pace(
            product.prefetch_bytes,
            block.code_words * CeilDiv(rows, kFusedTileRows));
        Observed(product.observer, 0, rows, [&] {
          ForEachTileOfRows(
              rows, kFusedTileRows, [&](int64_t first, int64_t count) {
                WithRowCount<1, kFusedTileRows>(count, [&](auto tile_rows) {
                  DecodeAndMultiplyTile<Decoder, tile_rows,
                                        FusedVectors<Decoder>(tile_rows)>(
                      decoder, block.code_words, product, first);
                });
              });
        });
      });
}

// Both ways give the same bits.
template <typename Decoder>
void DecodeAndMultiply(const StoredBlock& block, BlockProduct product,
                       uint32_t* scratch) {
  if (product.rows <= Decoder::kMostFusedRows)
    return MultiplyInRegisters<Decoder>(block, product);
  // Decoding a block takes about as long as multiplying this many rows by it.
  constexpr int64_t kCostInRows = 3;
  product.weights = scratch;
  product.weight_stride = StripWidth();
  ForEachPass<Decoder>(
      block, StripWidth(), product, [&](const Decoder& decoder) HWY_ATTR {
        const int64_t while_decoding =
            product.prefetch_bytes * kCostInRows / (kCostInRows + product.rows);
        product.prefetcher->Pace(while_decoding, block.code_words);
        uint32_t* const out = scratch;
        DecodeWords<kTileVectors>(
            decoder, 0, block.code_words, *product.prefetcher,
            [out](int64_t step, int vector, Words words) MOE_VECTOR_LAMBDA {
              hn::Store(words, WordTag(),
                        out + step * StripWidth() + vector * LaneCount());
            });
        product.prefetch_bytes -= while_decoding;
        MultiplyBlock(Decoder::kInstruction, product);
      });
}

// For weights that are stored as the instruction takes them.
template <Instruction kInstruction>
void MultiplyStored(const StoredBlock& block, BlockProduct product,
                    uint32_t* /*scratch*/) {
  TileObserver* const observer = product.observer;
  product.columns = product.weight_stride = block.line;
  product.prefetch_bytes = product.prefetch_bytes * block.line / kPanel;
  for (; product.column < kPanel; product.column += block.line) {
    const Block parts = block.At(product.column);
    product.weights = parts.codes;
    if (block.header_words > 0)
      product.column_scales = reinterpret_cast<const float*>(parts.header);
    product.observer =
        product.column + block.line == kPanel ? observer : nullptr;
    MultiplyBlock(kInstruction, product);
  }
}

// Calls emit(index of the weight, values) for each weight of a step.
template <Instruction kInstruction, typename Emit>
HWY_INLINE void ForEachWeight(int64_t step, Words words, const Emit& emit) {
  const FloatTag d;
  if constexpr (kInstruction == Instruction::kF32) {
    emit(step, hn::BitCast(d, words));
  } else if constexpr (kInstruction == Instruction::kBF16Dot) {
    emit(2 * step, hn::BitCast(d, hn::ShiftLeft<16>(words)));
    emit(2 * step + 1,
         hn::BitCast(d, hn::ShiftLeft<16>(hn::ShiftRight<16>(words))));
  } else {
    const Words bytes = AsWords(
        hn::Xor(AsBytes(words), Byte(kSignedWeights ? 0 : kInt8Offset)));
    HWY_UNROLL(4)
    for (int i = 0; i < 4; ++i)
      emit(4 * step + i, hn::ConvertTo(d, SignedByte(bytes, i)));
  }
}

// Each weight is zero in every pass but one, so adding them rounds nothing.
template <typename Decoder>
void Expand(const StoredBlock& block, const Expansion& shared) {
  constexpr int64_t kPerWord =
      Decoder::kStepsPerWord * ValuesPerWord(Decoder::kInstruction);
  const FloatTag d;
  const auto [first, end, lines] = shared;
  Prefetcher idle;
  for (int64_t column = 0, pass = 0; column < kPanel;) {
    const Decoder decoder(block, column, static_cast<int>(pass));
    const float* scales = decoder.Scales();
    DecodeWords<kTileVectors>(
        decoder, first / kPerWord, end / kPerWord, idle,
        [&](int64_t step, int vector, Words words) MOE_VECTOR_LAMBDA {
          const int64_t lane = vector * LaneCount();
          const Floats scale =
              scales == nullptr ? hn::Set(d, 1) : hn::Load(d, scales + lane);
          ForEachWeight<Decoder::kInstruction>(
              step, words,
              [&](int64_t weight, Floats values) MOE_VECTOR_LAMBDA {
                const int64_t at = (weight - first) * kPanel + column + lane;
                values = hn::Mul(values, scale);
                if (pass > 0) {
                  values = hn::Add(values, LoadFloats(lines.type, lines.data,
                                                      at, LaneCount()));
                }
                StoreFloats(values, lines.type, lines.data, at, LaneCount());
              });
        });
    pass = decoder.NeedsAnotherPass() ? pass + 1 : 0;
    if (pass == 0) column += StripWidth();
  }
}

// For a sum that runs through a whole block: one scale for all its inputs.
inline void QuantizeWholeBlock(const float* values, int64_t count,
                               uint32_t* codes, uint32_t* notes) {
  const std::span<const float> all(values, count);
  auto& block = *reinterpret_cast<InputBlock*>(notes);
  block.scale = moe::LargestMagnitude(all) / 127;
  block.correction =
      -kInt8Offset *
      moe::RoundToInt8(all, block.scale, reinterpret_cast<int8_t*>(codes));
}

constexpr Quantizer WholeBlockQuantizer() {
  return {QuantizeWholeBlock, kInputBlockWords};
}

template <typename Decoder>
Kernel DecodingKernel(const Quantizer& quantizer = {}) {
  return {.instruction = Decoder::kInstruction,
          .line = Decoder::Line(),
          .quantizer = quantizer,
          .multiply = DecodeAndMultiply<Decoder>,
          .expand = Expand<Decoder>};
}

// Calls body(InstructionTag) for each way to multiply values that bf16 holds.
template <typename Body>
void ForEachFloatInstruction(const Body& body) {
  ForEachBuilt<Instruction::kBF16Dot>(body);
  if constexpr (kMayLackBF16Dot) body(InstructionTag<Instruction::kF32>());
}

}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // MOE_KERNELS_DECODING_INL_H_
