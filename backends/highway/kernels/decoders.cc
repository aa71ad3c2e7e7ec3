#include "backends/highway/kernels/decoders.h"

#include <array>
#include <cstdint>
#include <type_traits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/highway/kernels/decoders.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "backends/highway/kernels/codecs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

// Calls emit(step, vector, words) for code words `first` to `end`, with
// `vector` a constant.
template <typename Codec, typename Emit>
HWY_INLINE void DecodeWords(const Codec& codec, int64_t first, int64_t end,
                            Prefetcher& shared_prefetcher, const Emit& emit) {
  Prefetcher prefetcher = shared_prefetcher;
  for (int64_t run = first / Codec::kRunWords, runs = end / Codec::kRunWords;
       run < runs; ++run) {
    const auto tables_of = [&](int vector) MOE_VECTOR_LAMBDA {
      return codec.TablesOf(run, vector % kTileVectors * LaneCount());
    };
    const Bytes t0 = tables_of(0), t1 = tables_of(1), t2 = tables_of(2),
                t3 = tables_of(3);
    const int64_t run_end = (run + 1) * Codec::kRunWords;
    for (int64_t word = run * Codec::kRunWords; word < run_end; ++word) {
      prefetcher.Tick();
      const auto decode = [&](int vector, Bytes tables) MOE_VECTOR_LAMBDA {
        if (vector >= kTileVectors) return;
        int64_t step = word * Codec::kStepsPerWord;
        codec.Decode(tables, word, vector * LaneCount(),
                     [&](Words words)
                         MOE_VECTOR_LAMBDA { emit(step++, vector, words); });
      };
      decode(0, t0);
      decode(1, t1);
      decode(2, t2);
      decode(3, t3);
    }
  }
  shared_prefetcher = prefetcher;
}

template <typename Codec>
bool Store(const DecodeJob& job, Prefetcher& prefetcher, uint32_t* out) {
  const Codec codec(job);
  DecodeWords(codec, 0, job.code_words, prefetcher,
              [&](int64_t step, int vector, Words words) MOE_VECTOR_LAMBDA {
                hn::Store(words, WordTag(),
                          out + step * StripWidth() + vector * LaneCount());
              });
  return codec.NeedsAnotherPass();
}

template <typename Codec, int kRows>
void MultiplyTile(const Codec& codec, const DecodeJob& job,
                  const BlockProduct& product, int64_t first) {
  const uint32_t* rows[kRows];
  HWY_UNROLL(4)
  for (int row = 0; row < kRows; ++row)
    rows[row] = product.inputs[first + row] + product.word;
  const auto weights_at = [&](auto step, int64_t column) MOE_VECTOR_LAMBDA {
    if constexpr (Codec::kMayHaveHighDigits)
      return codec.DecodeStep(step, column);
  };
  RunTile<Codec::kArithmetic, kRows, Codec::kMayHaveHighDigits>(
      product, first, weights_at,
      [&](const auto& for_each_sum) MOE_VECTOR_LAMBDA {
        DecodeWords(
            codec, 0, job.code_words, *product.prefetcher,
            [&](int64_t step, int decoded, Words words) MOE_VECTOR_LAMBDA {
              for_each_sum([&](int row, int vector, auto& sum)
                               MOE_VECTOR_LAMBDA {
                                 if (vector == decoded)
                                   sum = MultiplyAdd<Codec::kArithmetic>(
                                       words, Broadcast(rows[row] + step), sum);
                               });
            });
      });
}

template <typename Codec>
bool Multiply(const DecodeJob& job, const BlockProduct& product) {
  static constexpr std::array kTiles = {
      MultiplyTile<Codec, 1>, MultiplyTile<Codec, 2>, MultiplyTile<Codec, 3>,
      MultiplyTile<Codec, 4>};
  static_assert(kTiles.size() == kFusedTileRows);
  const Codec codec(job);
  ForEachTileOfRows(product.rows, kFusedTileRows,
                    [&](int64_t first, int64_t count) {
                      kTiles[count - 1](codec, job, product, first);
                    });
  return codec.NeedsAnotherPass();
}

// Calls emit(index of the weight, values) for each weight of a step.
template <Arithmetic kArithmetic, typename Emit>
HWY_INLINE void ForEachWeight(int64_t step, Words words, const Emit& emit) {
  const FloatTag d;
  const IntTag di;
  if constexpr (kArithmetic == Arithmetic::kF32) {
    emit(step, hn::BitCast(d, words));
  } else if constexpr (kArithmetic == Arithmetic::kBF16) {
    emit(2 * step, hn::BitCast(d, hn::ShiftLeft<16>(words)));
    emit(2 * step + 1,
         hn::BitCast(d, hn::ShiftLeft<16>(hn::ShiftRight<16>(words))));
  } else if constexpr (kArithmetic == Arithmetic::kInt8) {
    const Ints bytes =
        hn::BitCast(di, hn::Xor(AsBytes(words), Byte(kInt8Offset)));
    HWY_UNROLL(4)
    for (int i = 0; i < 4; ++i) {
      emit(4 * step + i, hn::ConvertTo(d, hn::ShiftRight<24>(hn::ShiftLeftSame(
                                              bytes, 24 - 8 * i))));
    }
  } else {
    const Ints pairs = hn::BitCast(di, words);
    const int64_t first = 2 * step - (step & 1);
    emit(first, hn::ConvertTo(d, hn::ShiftRight<16>(hn::ShiftLeft<16>(pairs))));
    emit(first + 2, hn::ConvertTo(d, hn::ShiftRight<16>(pairs)));
  }
}

// Each weight is zero in every pass but one, so adding them rounds nothing.
template <typename Codec, DType kType, bool kAdds>
bool ExpandPass(const DecodeJob& job, Expansion to) {
  constexpr int64_t kPerWord =
      Codec::kStepsPerWord * ValuesPerWord(Codec::kArithmetic);
  const FloatTag d;
  const Codec codec(job);
  Prefetcher idle;
  DecodeWords(
      codec, to.first / kPerWord, to.end / kPerWord, idle,
      [&](int64_t step, int vector, Words words) MOE_VECTOR_LAMBDA {
        const int64_t row = vector * LaneCount();
        const Floats scale =
            to.scales == nullptr ? hn::Set(d, 1) : hn::Load(d, to.scales + row);
        ForEachWeight<Codec::kArithmetic>(
            step, words, [&](int64_t weight, Floats values) MOE_VECTOR_LAMBDA {
              const int64_t at = (weight - to.first) * kPanel + row;
              values = hn::Mul(values, scale);
              if (kAdds) {
                values = hn::Add(values,
                                 LoadFloats(kType, to.lines, at, LaneCount()));
              }
              StoreFloats(values, kType, to.lines, at, LaneCount());
            });
      });
  return codec.NeedsAnotherPass();
}

template <typename Codec>
void Expand(DecodeJob job, const Expansion& to) {
  constexpr DType kType = kHasBf16Dot && Codec::kArithmetic != Arithmetic::kF32
                              ? DType::kBF16
                              : DType::kF32;
  [[maybe_unused]] bool more = ExpandPass<Codec, kType, false>(job, to);
  if constexpr (std::is_same_v<Codec, Mxfp4Codec>) {
    while (more) {
      ++job.pass;
      more = ExpandPass<Codec, kType, true>(job, to);
    }
  }
}

template <typename Codec, bool kNeededToMultiply = true>
Decoder DecoderOf() {
  Decoder decoder = {};
  if constexpr (kNeededToMultiply) {
    // A byte lookup runs on vector units that the multiplies leave idle.
    const bool cheap = kHasVnni && Codec::kArithmetic == Arithmetic::kInt8;
    decoder = {Store<Codec>, Multiply<Codec>, (cheap ? 3 : 1) * kFusedTileRows};
  }
  if constexpr (!std::is_same_v<Codec, Bf16Codec>)
    decoder.expand = Expand<Codec>;
  return decoder;
}

Decoder GetDecoder(Format::Type type) {
  switch (type) {
    case Format::Type::kF32:
      break;
    case Format::Type::kBF16:
      return DecoderOf<Bf16Codec, !kHasBf16Dot>();
    case Format::Type::kF16:
      return DecoderOf<F16Codec>();
    case Format::Type::kInt8:
      return DecoderOf<Int8Codec, !kHasInt8Dot>();
    case Format::Type::kInt4:
      return DecoderOf<Int4Codec>();
    case Format::Type::kMxfp4:
      return DecoderOf<Mxfp4Codec>();
    case Format::Type::kFp8:
      return DecoderOf<Fp8Codec>();
    case Format::Type::kInt4Grouped:
      return DecoderOf<Int4GroupedCodec>();
  }
  return {};
}

}  // namespace
}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe {

HWY_EXPORT(GetDecoder);

Decoder Decoder::ForThisCpu(Format::Type type) {
  return HWY_DYNAMIC_DISPATCH(GetDecoder)(type);
}

}  // namespace moe
#endif  // HWY_ONCE
