// How one row of a weight matrix is stored: as 32-bit words, the same on every
// CPU, in files and in memory. Backends rearrange words but never change them.
//
// A row is a sequence of blocks, the last of which may be shorter. A block is
// an optional f32 scale, optional side words, and then the codes. A row of f32,
// bf16 or f16 is just its values, padded with a zero to a whole word.
// docs/formats.md gives each layout.

#ifndef MOE_FORMATS_FORMAT_H_
#define MOE_FORMATS_FORMAT_H_

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "moe/base/tensor.h"
#include "moe/weights/array_view.h"

namespace moe {

struct BlockGeometry {
  // A side word describes this many weights.
  static constexpr int64_t kWeightsPerSideWord = 128;

  constexpr int64_t HeaderWords(int64_t weights) const {
    return (has_scale ? 1 : 0) +
           (has_side_words ? CeilDiv(weights, kWeightsPerSideWord) : 0);
  }
  // Of a block of `weights`, which is a multiple of `granule`.
  constexpr int64_t Words(int64_t weights) const {
    return HeaderWords(weights) + weights / weights_per_word;
  }

  int64_t block_weights;
  int64_t granule;  // A row is padded with zeros to a multiple of this.
  int64_t weights_per_word;
  bool has_scale;
  bool has_side_words;
};

struct Format {
  enum class Type : uint8_t {
    kF32,
    kBF16,
    kF16,
    kInt8,
    kInt4,
    kMxfp4,
    kFp8,
    kInt4Grouped
  };

  static constexpr int kLargestScaleGroup = 128;
  static constexpr int kScaleGroupMultiple = 8;

  // "f32", "bf16", "f16", "int8", "int4", "mxfp4", "fp8", "int4_grouped".
  static std::vector<std::string> Names();
  static std::optional<Format> FromName(std::string_view name);

  static Format Of(Scalar scalar) { return {static_cast<Type>(scalar)}; }

  std::string_view name() const;
  // The type of the values, unless they are quantised.
  std::optional<Scalar> scalar() const {
    if (quantized()) return std::nullopt;
    return static_cast<Scalar>(type);
  }
  bool can_encode() const { return true; }
  bool quantized() const { return type > Type::kF16; }
  // Whether rows are quantised after the rotation of moe/simd/quantize.h.
  bool rotated() const { return type == Type::kInt8 || type == Type::kInt4; }
  BlockGeometry geometry() const;
  int64_t RowWords(int64_t cols) const;

  // Rounds `values` to this format. `words` has room for RowWords().
  void Encode(std::span<const float> values, uint32_t* words) const;
  // The same for several rows of a matrix, which may then be rounded better.
  void EncodeRows(std::span<const float> values, int64_t cols,
                  uint32_t* words) const {
    for (int64_t row = 0; row * cols < std::ssize(values); ++row)
      Encode(values.subspan(row * cols, cols), words + row * RowWords(cols));
  }
  // The values that `words` stand for.
  void Decode(const uint32_t* words, std::span<float> values) const;

  // Builds a row of `cols` weights, with no rounding, from the codes that
  // published checkpoints store, first weight first (in the low nibble).
  //   fp8:          an E4M3 byte a weight; a scale for each `scale_group`
  //   int4_grouped: a nibble n for n - 8; a scale for each `scale_group`
  //   mxfp4:        an E2M1 nibble; a power of two for each 32 weights
  void Import(int64_t cols, const uint8_t* codes, const float* scales,
              uint32_t* words) const;

  bool operator==(const Format&) const = default;

  Type type = Type::kF32;
  // Weights that share a scale, in fp8 and int4_grouped.
  int scale_group = kLargestScaleGroup;
};

}  // namespace moe

#endif  // MOE_FORMATS_FORMAT_H_
