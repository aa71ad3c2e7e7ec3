#include "moe/formats/affine_layout.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <optional>

namespace moe {
namespace {

// The bits of `value`, rounded to leave the lowest `dropped` of them zero.
uint32_t Shortened(float value, int dropped) {
  const auto bits = std::bit_cast<uint32_t>(std::isnan(value) ? NAN : value);
  return (bits + (1U << (dropped - 1))) >> dropped << dropped;
}

uint32_t HalfBits(float value) {
  constexpr uint32_t kNan = 0x7E00;
  return std::isfinite(value) ? AffineLayout::Half::FromFloat(value) : kNan;
}

}  // namespace

std::optional<AffineLayout> AffineLayout::Of(const Format& format) {
  for (const auto& [name, layout] : kAffineFormats) {
    if (name == format.name()) return layout;
  }
  return std::nullopt;
}

std::optional<Format> AffineLayout::ToFormat() const {
  for (const auto& [name, layout] : kAffineFormats) {
    if (layout == *this) return Format::FromName(name);
  }
  return std::nullopt;
}

uint32_t AffineLayout::WithZeroPoint(float scale, uint32_t zero_point) {
  return Shortened(scale, 8) | zero_point;
}

uint32_t AffineLayout::Pair(Line line) const {
  if (header == AffineHeader::kF16Pair)
    return HalfBits(line.scale) | HalfBits(line.offset) << 16;
  return Shortened(line.scale, 16) >> 16 | Shortened(line.offset, 16);
}

void ImportAffine(const Format& format, int64_t cols, const uint32_t* headers,
                  const uint8_t* codes, uint32_t* words) {
  const BlockGeometry geometry = format.geometry();
  for (int64_t first = 0; first < cols; first += geometry.block_weights) {
    const int64_t weights = std::min(geometry.block_weights, cols - first);
    const int64_t code_words =
        geometry.CodeWords(RoundUp(weights, AffineLayout::kRun));
    const int64_t bytes = CeilDiv(weights * geometry.code_bits, 8);
    *words++ = *headers++;
    words[code_words - 1] = 0;
    std::memcpy(words, codes, bytes);
    words += code_words;
    codes += bytes;
  }
}

}  // namespace moe
