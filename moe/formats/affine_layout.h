// The affine formats, for the CPU and the GPU. A block is one header word and
// then unsigned codes, each `bits` long, from the lowest bit on and across
// words. Weight i is scale * code i + offset.

#ifndef MOE_FORMATS_AFFINE_LAYOUT_H_
#define MOE_FORMATS_AFFINE_LAYOUT_H_

#include <bit>
#include <cstdint>
#include <optional>
#include <string_view>

#include "moe/formats/format.h"
#include "moe/formats/minifloat.h"
#include "moe/math/host_device.h"

namespace moe {

// Each keeps what some publishers store, in no more room than they take.
enum class AffineHeader : uint8_t {
  kZeroPoint,  // An f32 scale whose lowest byte is instead the code for zero.
  kBF16Pair,   // The scale in the low half, and the offset in the high half.
  kF16Pair,
};

struct AffineLayout {
  using Half = Minifloat<5, 10, 0x7BFF>;
  // So many codes are a whole number of bytes, within two words.
  static constexpr int kRun = 8;
  static constexpr uint32_t kZeroPointBits = 0xFF;

  struct Line {
    float scale;
    float offset;
  };

  // None for a format that is not affine.
  static std::optional<AffineLayout> Of(const Format& format);
  // None if there is no such format.
  std::optional<Format> ToFormat() const;

  bool operator==(const AffineLayout&) const = default;

  // Headers. They round a value that has more bits than they hold.
  static uint32_t WithZeroPoint(float scale, uint32_t zero_point);
  uint32_t Pair(Line line) const;

  MOE_HOST_DEVICE Line LineOf(uint32_t word) const {
    if (header == AffineHeader::kF16Pair)
      return {Half::ToFloat(word), Half::ToFloat(word >> 16)};
    if (header == AffineHeader::kBF16Pair) {
      return {std::bit_cast<float>(word << 16),
              std::bit_cast<float>(word & 0xFFFF0000)};
    }
    const auto scale = std::bit_cast<float>(word & ~kZeroPointBits);
    return {scale, -scale * static_cast<float>(word & kZeroPointBits)};
  }

  // Stores kRun weights from `first`, a multiple of that. The products are
  // exact, so it is all one whether a compiler fuses them with the sums.
  MOE_HOST_DEVICE void DecodeRun(Block block, unsigned first,
                                 float* values) const {
    const Line line = LineOf(*block.header);
    const unsigned start = first * bits;
    const uint64_t codes =
        (block.codes[start / 32] |
         uint64_t{block.codes[(start + kRun * bits - 1) / 32]} << 32) >>
        start % 32;
    for (int i = 0; i < kRun; ++i) {
      const uint32_t code =
          static_cast<uint32_t>(codes >> i * bits) & largest_code();
      values[i] = line.scale * static_cast<float>(code) + line.offset;
    }
  }

  constexpr uint32_t largest_code() const { return (1U << bits) - 1; }

  AffineHeader header = AffineHeader::kZeroPoint;
  int bits = 0;
};

struct NamedAffineLayout {
  std::string_view name;
  AffineLayout layout;
};

inline constexpr NamedAffineLayout kAffineFormats[] = {
    {"int4_zero_point", {AffineHeader::kZeroPoint, 4}},
    {"int8_zero_point", {AffineHeader::kZeroPoint, 8}},
    {"affine2", {AffineHeader::kBF16Pair, 2}},
    {"affine3", {AffineHeader::kBF16Pair, 3}},
    {"affine4", {AffineHeader::kBF16Pair, 4}},
    {"affine5", {AffineHeader::kBF16Pair, 5}},
    {"affine6", {AffineHeader::kBF16Pair, 6}},
    {"affine8", {AffineHeader::kBF16Pair, 8}},
    {"affine2_f16", {AffineHeader::kF16Pair, 2}},
    {"affine3_f16", {AffineHeader::kF16Pair, 3}},
    {"affine4_f16", {AffineHeader::kF16Pair, 4}},
    {"affine5_f16", {AffineHeader::kF16Pair, 5}},
    {"affine6_f16", {AffineHeader::kF16Pair, 6}},
    {"affine8_f16", {AffineHeader::kF16Pair, 8}}};

// Builds a row of `cols` weights of an affine `format`, from a header for each
// block and the codes of the whole row, which lie as those of a block do.
void ImportAffine(const Format& format, int64_t cols, const uint32_t* headers,
                  const uint8_t* codes, uint32_t* words);

}  // namespace moe

#endif  // MOE_FORMATS_AFFINE_LAYOUT_H_
