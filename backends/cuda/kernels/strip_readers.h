// Readers of int8, int4 and MXFP4, which decode two weights an instruction.
// They spell out moe/formats/block_layout.h, against which they are tested.
//
// A strip is kStrip columns of a row, from a multiple of kStrip. It lies in one
// block and has one side word. A strip reader has:
//
//   Strip(matrix, row, col)  of the strip that has the vector at `col`
//   Fetch(ahead)           the codes of the vector that many columns further on
//   Decode(codes, offset)  their values, exactly, as packed bf16. `offset` is
//                          from the strip's start, and may be rounded down to
//                          32
//   factor()               which multiplies all the strip's values

#ifndef BACKENDS_CUDA_KERNELS_STRIP_READERS_H_
#define BACKENDS_CUDA_KERNELS_STRIP_READERS_H_

#include <bit>
#include <cstdint>
#include <cstring>

#include "backends/cuda/gpu_matrix.h"
#include "backends/cuda/kernels/vectors.h"
#include "cuda_bf16.h"
#include "moe/formats/block_layout.h"

namespace moe::cuda {

inline constexpr unsigned kStrip = 128;

// a * b + c, on pairs of bf16, rounded once.
__device__ inline uint32_t MultiplyAddPairs(uint32_t a, uint32_t b,
                                            uint32_t c) {
  const auto pair = [](uint32_t word) {
    __nv_bfloat162 value;
    memcpy(static_cast<void*>(&value), &word, sizeof word);
    return value;
  };
  const __nv_bfloat162 result = __hfma2(pair(a), pair(b), pair(c));
  memcpy(&a, &result, sizeof a);
  return a;
}

constexpr uint32_t BothHalves(float value) {
  return (std::bit_cast<uint32_t>(value) >> 16) * 0x10001;
}

// Gives the low half of `pair` the top bit of byte `kLow`, and the high half
// that of byte `kHigh`, of the eight bytes of `first` and `second`.
template <int kLow, int kHigh>
__device__ uint32_t WithSigns(uint32_t pair, uint32_t first, uint32_t second) {
  return pair |
         (__byte_perm(first, second, kHigh << 12 | kLow << 4) & 0x80008000);
}

// Sixteen bytes in registers.
struct ByteTable {
  template <typename Entry>
  static constexpr ByteTable Of(const Entry& entry) {
    ByteTable table{};
    for (int i = 0; i < 16; ++i)
      table.words[i / 4] |= (static_cast<uint32_t>(entry(i)) & 255)
                            << 8 * (i % 4);
    return table;
  }

  // The entries that the lowest four nibbles name, of the first eight or of
  // all.
  __device__ uint32_t OfEight(uint32_t nibbles) const {
    return __byte_perm(words[0], words[1], nibbles);
  }
  __device__ uint32_t OfSixteen(uint32_t nibbles) const {
    return __byte_perm(OfEight(nibbles),
                       __byte_perm(words[2], words[3], nibbles),
                       0x3210 | (nibbles >> 1 & 0x4444));
  }

  uint32_t words[4];
};

// The words of a strip, in a format with blocks of 512 weights.
template <int kCodeBits, bool kHasScale, bool kHasSide>
class StripWords {
 public:
  // How many strips make as many bytes as one of int8.
  static constexpr int kInFlight = 8 / kCodeBits;

  StripWords() = default;
  __device__ StripWords(const MatrixView& matrix, const uint32_t* row,
                        unsigned col) {
    constexpr unsigned kBlock = 512;
    const unsigned start = col / kBlock * kBlock;
    const unsigned left = matrix.coded_cols - start;
    const unsigned strips =
        ((left < kBlock ? left : kBlock) + kStrip - 1) / kStrip;
    const uint32_t* block = row + col / kBlock * matrix.block_words;
    if constexpr (kHasScale) factor_ = __uint_as_float(*block++);
    if constexpr (kHasSide) side_ = block[(col - start) / kStrip];
    codes_ =
        block + ((kHasSide ? strips : 0) + (col - start) / (32 / kCodeBits));
  }

  __device__ float factor() const { return factor_; }

 protected:
  const uint32_t* codes_ = nullptr;
  uint32_t side_ = 0;
  float factor_ = 1;
};

struct Int8Strip : StripWords<8, true, false> {
  using Codes = uint64_t;
  using StripWords::StripWords;

  __device__ Codes Fetch(int ahead) const {
    const uint32_t* words = codes_ + ahead / 4;
    return words[0] | uint64_t{words[1]} << 32;
  }
  __device__ static uint4 Decode(Codes codes, unsigned /*offset*/) {
    const auto low = static_cast<uint32_t>(codes);
    const auto high = static_cast<uint32_t>(codes >> 32);
    return {Pair(low, 0), Pair(low, 2), Pair(high, 0), Pair(high, 2)};
  }

 private:
  // A byte below the bits of 2^23 adds its value to that float.
  __device__ static uint32_t Value(uint32_t word, int byte) {
    return __float_as_uint(
        __uint_as_float(__byte_perm(word, 0x4B000000, 0x7440 + byte)) -
        (0x1p23F + kInt8Offset));
  }
  __device__ static uint32_t Pair(uint32_t word, int byte) {
    return __byte_perm(Value(word, byte), Value(word, byte + 1), 0x7632);
  }
};

// What Int4Strip relies on: that a value is its base times its multiplier,
// rounded to the nearest with no ties; and that bit 3 of a code and bit 2 of a
// table give their signs.
constexpr bool Int4CodebookSuits() {
  for (int table = 0; table < Codebook::kTables; ++table) {
    const int multiplier = kInt4Codebook.multipliers[table];
    const int size = multiplier < 0 ? -multiplier : multiplier;
    if ((multiplier < 0) != ((table & 4) != 0) || size < 64 || size > 128)
      return false;
    for (int code = 0; code < Codebook::kCodes; ++code) {
      const int base = kInt4Codebook.Value(3, code);
      if ((base < 0) != (code < 8) || base != kInt4Codebook.base[code] ||
          (base * multiplier & 127) == 64) {
        return false;
      }
    }
  }
  return true;
}
static_assert(Int4CodebookSuits());

// Byte j of a word of codes has weights j and j + 4. Byte j of the side word
// has their table, for each half of the strip.
struct Int4Strip : StripWords<4, true, true> {
  using Codes = uint32_t;
  using StripWords::StripWords;

  __device__ Codes Fetch(int ahead) const { return codes_[ahead / 8]; }

  __device__ uint4 Decode(Codes codes, unsigned offset) const {
    constexpr ByteTable kBases = ByteTable::Of([](int code) {
      return (code < 8 ? -1 : 1) * kInt4Codebook.Value(3, code);
    });
    // The low byte of the bf16 for a multiplier from 0.5 to 1.
    constexpr ByteTable kMultipliers = ByteTable::Of([](int table) {
      return 2 * kInt4Codebook.multipliers[table % Codebook::kTables & ~4] -
             128;
    });
    const unsigned half = offset / kInt4Run;
    const auto multipliers = [&](uint32_t bytes) {
      return __byte_perm(bytes, 0x3F, 0x4240 + 0x101 * half);
    };
    const uint32_t by01 = multipliers(kMultipliers.OfSixteen(side_));
    const uint32_t by23 = multipliers(kMultipliers.OfSixteen(side_ >> 16));
    const uint32_t bases01 = kBases.OfSixteen(codes);
    const uint32_t bases23 = kBases.OfSixteen(codes >> 16);
    const uint32_t flips = (~side_ >> 4 * half & 0x04040404) * 0x22;
    const uint32_t signs = codes ^ flips;
    return {WithSigns<0, 1>(Product<0>(bases01, by01), signs << 4, signs),
            WithSigns<2, 3>(Product<0>(bases23, by23), signs << 4, signs),
            WithSigns<4, 5>(Product<1>(bases01, by01), signs << 4, signs),
            WithSigns<6, 7>(Product<1>(bases23, by23), signs << 4, signs)};
  }

 private:
  // Bytes kFirst and kFirst + 2 of `bases`, times `by`, as whole numbers. From
  // 128 to 255 a bf16 has just the integers, so the sum below rounds to one.
  template <int kFirst>
  __device__ static uint32_t Product(uint32_t bases, uint32_t by) {
    constexpr uint32_t kOne = BothHalves(1);
    constexpr uint32_t kPlus = BothHalves(128);
    constexpr uint32_t kMinus = BothHalves(-128);
    const uint32_t raised = __byte_perm(bases, kPlus, 0x5250 + 0x101 * kFirst);
    const uint32_t sum =
        MultiplyAddPairs(raised, by, MultiplyAddPairs(by, kMinus, kPlus));
    return MultiplyAddPairs(sum, kOne, kMinus);
  }
};

struct Mxfp4Strip : StripWords<4, false, true> {
  using Codes = uint32_t;
  using StripWords::StripWords;

  __device__ Codes Fetch(int ahead) const { return codes_[ahead / 8]; }

  __device__ uint4 Decode(Codes codes, unsigned offset) const {
    constexpr CodeOrder kOrder = kMxfp4Order;
    const uint32_t nibbles = kOrder.ToPublished(codes);
    // E8M0ToFloat, with no branch: 0 and 255 also set the mantissa's top bit.
    // It is a power of two, so the products are exact.
    const uint32_t exponent = side_ >> 8 * (offset / kMxfp4Group) & 255;
    const uint32_t scale =
        exponent * 0x800080 + (((exponent + 1) & 254) == 0 ? 0x400040 : 0);
    return {Pair<0>(nibbles, scale), Pair<1>(nibbles, scale),
            Pair<2>(nibbles, scale), Pair<3>(nibbles, scale)};
  }

 private:
  template <int kByte>
  __device__ static uint32_t Pair(uint32_t nibbles, uint32_t scale) {
    constexpr ByteTable kLow =
        ByteTable::Of([](int code) { return BothHalves(E2M1::ToFloat(code)); });
    constexpr ByteTable kHigh = ByteTable::Of(
        [](int code) { return BothHalves(E2M1::ToFloat(code)) >> 8; });
    const uint32_t four = nibbles >> 16 * (kByte / 2);
    const uint32_t sizes = __byte_perm(kLow.OfEight(four), kHigh.OfEight(four),
                                       kByte % 2 == 0 ? 0x5140 : 0x7362);
    return MultiplyAddPairs(
        WithSigns<kByte, kByte + 4>(sizes, nibbles << 4, nibbles), scale,
        BothHalves(-0.0F));
  }
};

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_KERNELS_STRIP_READERS_H_
