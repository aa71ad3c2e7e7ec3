// ggml's quantised types, as GGUF files and llama.cpp hold them. Each is a
// format with the same bytes, grouped so that they can be read as words.

#ifndef MOE_FORMATS_GGML_TYPE_H_
#define MOE_FORMATS_GGML_TYPE_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "moe/formats/format.h"

namespace moe {

// Some of the bytes of one of ggml's blocks.
struct ByteRun {
  constexpr bool Holds(int byte) const {
    return byte >= first && byte < first + count;
  }

  int first = 0;
  int count = 0;
};

// A block of the format is made of several of ggml's blocks. Each of its three
// parts is those bytes of the first one, then of the second, and so on.
struct GgmlType {
  // Null if no format is registered for it.
  static const GgmlType* Find(int64_t id);

  constexpr int64_t bytes() const {
    return header.count + side.count + codes.count;
  }
  constexpr BlockGeometry geometry() const {
    // Two headers of half a word make a whole one.
    const int64_t block = header.count == 2 ? 512 : 256;
    return {.block_weights = block,
            .granule = weights,
            .code_bits = int64_t{8} * codes.count / weights,
            .header_words = header.count * (block / weights) / 4,
            .weights_per_side_word =
                side.count == 0 ? 0 : CeilDiv(4 * weights, side.count)};
  }

  // Between ggml's rows and the format's. `cols` is a multiple of `weights`.
  void Import(const std::byte* from, int64_t rows, int64_t cols,
              uint32_t* words) const;
  void Export(const uint32_t* words, int64_t rows, int64_t cols,
              std::byte* to) const;

  std::string_view format;
  int64_t id;       // ggml's number for it.
  int64_t weights;  // In one of ggml's blocks.
  ByteRun header;
  ByteRun side;
  ByteRun codes;
};

// `type` lasts as long as the process. For start-up only.
void RegisterGgmlType(const GgmlType& type);

// Rows of any of ggml's types that has a format, floats included.
class GgmlRows {
 public:
  static std::optional<GgmlRows> Of(int64_t id);

  const Format& format() const { return format_; }
  // The length of a row is a multiple of this.
  int64_t granule() const { return type_ == nullptr ? 1 : type_->weights; }
  // As ggml stores them.
  int64_t Bytes(int64_t weights) const;

  void Import(const std::byte* from, int64_t rows, int64_t cols,
              uint32_t* words) const;
  void Export(const uint32_t* words, int64_t rows, int64_t cols,
              std::byte* to) const;

 private:
  GgmlRows(const Format& format, const GgmlType* type)
      : format_(format), type_(type) {}

  Format format_;
  const GgmlType* type_;  // Null for floats.
};

}  // namespace moe

#endif  // MOE_FORMATS_GGML_TYPE_H_
