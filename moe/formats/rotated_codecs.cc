// moekit's own formats, int8 and int4, which quantise rotated weights.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <span>

#include "moe/formats/block_codecs.h"
#include "moe/formats/codebooks.h"
#include "moe/simd/quantize.h"

namespace moe {
namespace {

static_assert(kLongestBlock == kLongestRotation);

void EncodeInt8(std::span<float> values, BlockParts<uint32_t> block) {
  Rotate(values);
  const float step = LargestMagnitude(values) / 127;
  *block.scale = std::bit_cast<uint32_t>(step);
  RoundToInt8(values, step, reinterpret_cast<int8_t*>(block.codes));
  for (size_t i = 0; i < values.size() / 4; ++i)
    block.codes[i] ^= 0x01010101U * kInt8Offset;
}

// For a weight measured in units of two steps: its best code in each table.
struct Int4Choice {
  std::array<int32_t, Codebook::kTables> squared_error;
  std::array<uint8_t, Codebook::kTables> code;
};

// Measuring in two steps lets the search see weights beyond the tables' ends.
constexpr int kStepsPerUnit = 2;

constexpr std::array<Int4Choice, 256> kInt4Choices = [] {
  std::array<Int4Choice, 256> choices{};
  for (int byte = 0; byte < 256; ++byte) {
    const int weight = kStepsPerUnit * (byte < 128 ? byte : byte - 256);
    Int4Choice& choice = choices[byte];
    for (int table = 0; table < Codebook::kTables; ++table) {
      for (int code = 0; code < Codebook::kCodes; ++code) {
        const int value = kInt4Codebook.Value(table, code);
        const int error = (weight - value) * (weight - value);
        if (code > 0 && error >= choice.squared_error[table]) continue;
        choice.squared_error[table] = error;
        choice.code[table] = static_cast<uint8_t>(code);
      }
    }
  }
  return choices;
}();

// The 16 weights that share a table are every fourth one from `units`.
int BestTable(const uint8_t* units) {
  std::array<int32_t, Codebook::kTables> errors{};
  for (int64_t i = 0; i < kInt4Run; i += 4) {
    for (int table = 0; table < Codebook::kTables; ++table) {
      errors[table] += kInt4Choices[units[i]].squared_error[table];
    }
  }
  // With the table in the low bits, the search has no branch to mispredict.
  int32_t best = INT32_MAX;
  for (int table = 0; table < Codebook::kTables; ++table)
    best = std::min(best, errors[table] * Codebook::kTables + table);
  return best % Codebook::kTables;
}

// The step that gives the weights the spread that the tables were fitted to.
// The sum is in integers, so that every CPU gets the same one.
float Int4Step(std::span<const float> values) {
  const float fine_step = LargestMagnitude(values) / 127;
  int8_t codes[kLongestBlock];
  RoundToInt8(values, fine_step, codes);
  int32_t squares = 0;
  for (size_t i = 0; i < values.size(); ++i) squares += codes[i] * codes[i];
  const float deviation = std::sqrt(static_cast<float>(squares) /
                                    static_cast<float>(values.size()));
  // The second term cuts no weight by more than a fifth.
  return fine_step * std::max(deviation / kInt4Deviation, 0.8F);
}

void EncodeInt4(std::span<float> values, BlockParts<uint32_t> block) {
  Rotate(values);
  const float step = Int4Step(values);
  *block.scale = std::bit_cast<uint32_t>(step);
  uint8_t units[kLongestBlock];
  RoundToInt8(values, kStepsPerUnit * step, reinterpret_cast<int8_t*>(units));
  auto* bytes = reinterpret_cast<uint8_t*>(block.codes);
  for (int64_t run = 0; run < std::ssize(values) / kInt4Run; ++run) {
    if (run % 2 == 0) block.side[run / 2] = 0;
    for (int64_t position = 0; position < 4; ++position) {
      const uint8_t* first = units + run * kInt4Run + position;
      const int table = BestTable(first);
      block.side[run / 2] |= static_cast<uint32_t>(table)
                             << (8 * position + 4 * (run % 2));
      for (int64_t word = 0; word < kInt4Run / 8; ++word) {
        bytes[run * kInt4Run / 2 + 4 * word + position] =
            kInt4Choices[first[8 * word]].code[table] |
            kInt4Choices[first[8 * word + 4]].code[table] << 4;
      }
    }
  }
}

template <typename Layout>
void DecodeRotated(Block block, std::span<float> values) {
  DecodeBlock<Layout, kShortestRotation>(block, values);
  RotateBack(values);
}

}  // namespace

const BlockCodec kInt8Codec = {EncodeInt8, DecodeRotated<Int8Layout>};
const BlockCodec kInt4Codec = {EncodeInt4, DecodeRotated<Int4Layout>};

}  // namespace moe
