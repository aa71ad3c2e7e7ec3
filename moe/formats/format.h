// How one row of a weight matrix is stored: as 32-bit words, the same on every
// CPU and in every file. A kernel may rearrange them, but gives them back
// unchanged.
//
// A row of f32, bf16 or f16 is its values, padded with a zero to a whole word.
// In any other format it is a sequence of blocks, the last of which may be
// shorter. Those formats are plugins, and this is all that one needs:
//
//   MOE_REGISTER_FORMAT({.name = "int2",
//                        .geometry = {.block_weights = 64, .granule = 16,
//                                     .code_bits = 2, .header_words = 2},
//                        .decode = Decode, .encode = Encode});

#ifndef MOE_FORMATS_FORMAT_H_
#define MOE_FORMATS_FORMAT_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "moe/base/tensor.h"
#include "moe/weights/array_view.h"

namespace moe {

inline constexpr int64_t kLongestBlock = 512;

// A block's words, by part.
template <typename Word>
struct BlockParts {
  Word* header;
  Word* side;
  Word* codes;
};

using Block = BlockParts<const uint32_t>;

// A block is its header, its side words, and then its codes. The sizes are for
// a block of `weights`, which is a multiple of `granule`.
struct BlockGeometry {
  constexpr int64_t HeaderWords(int64_t weights) const {
    return header_words + (weights_per_side_word == 0
                               ? 0
                               : CeilDiv(weights, weights_per_side_word));
  }
  constexpr int64_t CodeWords(int64_t weights) const {
    return CeilDiv(weights * code_bits, 32);
  }
  constexpr int64_t Words(int64_t weights) const {
    return HeaderWords(weights) + CodeWords(weights);
  }

  // At most kLongestBlock. 0 leaves it to the config's `scale_group`.
  int64_t block_weights = 0;
  int64_t granule = 1;  // A row is padded with zeros to a multiple of this.
  int64_t code_bits = 0;
  // What holds for the whole block, such as a scale and a zero point.
  int64_t header_words = 0;
  // For what holds for a part of it, such as the scales of sub-blocks.
  int64_t weights_per_side_word = 0;
};

// Of the block that starts at `words` and holds `weights`, padding included.
template <typename Word>
constexpr BlockParts<Word> PartsOf(const BlockGeometry& geometry,
                                   int64_t weights, Word* words) {
  return {words, words + geometry.header_words,
          words + geometry.HeaderWords(weights)};
}

// The blocks at one place in neighbouring rows of a matrix.
struct Band {
  static constexpr int64_t kMostRows = 32;

  ConstTensor values;  // f32, without the padding.
  // Rounds a row's values, which are padded and may be overwritten.
  template <typename Encode>
  void ForEachRow(const Encode& encode) const {
    alignas(64) float copy[kLongestBlock];
    for (int64_t row = 0; row < values.rows; ++row)
      encode(std::span(copy, padded), Open(row, copy));
  }
  BlockParts<uint32_t> Open(int64_t row, float* copy) const;

  int64_t padded;
  BlockGeometry geometry;
  uint32_t* words;
  int64_t row_words;
};

struct FormatDefinition {
  std::string_view name;
  BlockGeometry geometry;

  // Stores a block's weights, padding included.
  void (*decode)(Block block, std::span<float> values) = nullptr;

  // The rest is optional.

  // Rounds `values`, which it may overwrite. The block's words start as zeros.
  void (*encode)(std::span<float> values, BlockParts<uint32_t> block) = nullptr;
  // In place of `encode`, for rounding that looks at whole columns.
  void (*encode_band)(const Band& band) = nullptr;
  // For Format::Import: builds `count` blocks of `weights` each, `stride` words
  // apart. `scales` has one for each `weights_per_scale`, or else each block.
  void (*import)(int64_t count, int64_t weights, const void* codes,
                 const float* scales, BlockParts<uint32_t> first,
                 int64_t stride) = nullptr;
  int64_t weights_per_scale = 0;
  uint8_t published_zeros = 0;  // A byte of codes that stand for zero.
  // The codes are of weights rotated by moe/simd/quantize.h. `decode` rotates
  // them back, but a kernel rotates its input instead.
  bool rotated = false;
};

// `definition` lasts as long as the process. Returns whether it can be used.
bool RegisterFormat(const FormatDefinition& definition);

class Format {
 public:
  static constexpr int kLargestScaleGroup = 128;
  static constexpr int kScaleGroupMultiple = 8;

  Format() = default;  // f32.
  static Format Of(Scalar scalar);

  // "f32", "bf16", "f16", and then the registered formats, sorted.
  static std::vector<std::string> Names();
  static std::optional<Format> FromName(std::string_view name);
  // Why FromName refuses a name that is registered. Empty for any other.
  static std::string Problem(std::string_view name);

  const FormatDefinition& definition() const;
  std::string_view name() const { return definition().name; }
  bool quantized() const { return definition_ != nullptr; }
  // The type of the values, unless they are quantised.
  std::optional<Scalar> scalar() const {
    return quantized() ? std::nullopt : std::optional(scalar_);
  }
  bool rotated() const { return definition().rotated; }
  bool can_encode() const;
  BlockGeometry geometry() const;
  int64_t RowWords(int64_t cols) const;

  // Rounds rows of `cols` values to this format, which can encode. `words` has
  // room for RowWords() for each.
  void EncodeRows(std::span<const float> values, int64_t cols,
                  uint32_t* words) const;
  void Encode(std::span<const float> row, uint32_t* words) const {
    EncodeRows(row, std::ssize(row), words);
  }
  // The values that the words of a row stand for, or of its blocks from any on.
  void Decode(const uint32_t* words, std::span<float> values) const;

  // Builds a row of `cols` weights, with no rounding, from the codes that
  // published checkpoints store, first weight first (in the low nibble).
  //   fp8:          an E4M3 byte a weight; a scale for each `scale_group`
  //   int4_grouped: a nibble n for n - 8; a scale for each `scale_group`
  //   mxfp4:        an E2M1 nibble; a power of two for each 32 weights
  void Import(int64_t cols, const uint8_t* codes, const float* scales,
              uint32_t* words) const;

  // Whether the same words mean the same.
  bool operator==(const Format& other) const;

  // The weights of a block, in a format whose geometry leaves that open.
  int scale_group = kLargestScaleGroup;

 private:
  Scalar scalar_ = Scalar::kF32;
  const FormatDefinition* definition_ = nullptr;
};

}  // namespace moe

// One in a file. The argument initialises a FormatDefinition.
#define MOE_REGISTER_FORMAT(...)                                     \
  static constexpr ::moe::FormatDefinition kMoeFormat = __VA_ARGS__; \
  [[maybe_unused]] static const bool kMoeFormatIsRegistered =        \
      ::moe::RegisterFormat(kMoeFormat)

#endif  // MOE_FORMATS_FORMAT_H_
