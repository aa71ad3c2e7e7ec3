#include "formats/int4_rounding.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <span>

#include "formats/column_guard.h"
#include "moe/formats/codebooks.h"
#include "moe/simd/quantize.h"

namespace moe {
namespace {

// Of normal weights, in steps, for which the tables do best.
constexpr float kDeviation = 36;

// Measuring in two steps lets the search see weights beyond the tables' ends.
constexpr int kStepsPerUnit = 2;

// For a weight in such units: its best code in each table.
struct Choice {
  // At most 4095, so that sixteen add up in 16 bits.
  std::array<uint16_t, Codebook::kTables> squared_error;
  std::array<uint8_t, Codebook::kTables> code;
};

const std::array<Choice, 256> kChoices = [] {
  std::array<Choice, 256> choices{};
  for (int byte = 0; byte < 256; ++byte) {
    const int weight = kStepsPerUnit * (byte < 128 ? byte : byte - 256);
    for (int table = 0; table < Codebook::kTables; ++table) {
      int least = INT32_MAX;
      for (int code = 0; code < Codebook::kCodes; ++code) {
        const int error = std::abs(weight - kInt4Codebook.Value(table, code));
        if (error >= least) continue;
        least = error;
        choices[byte].code[table] = static_cast<uint8_t>(code);
      }
      choices[byte].squared_error[table] =
          static_cast<uint16_t>(std::min(least * least, 4095));
    }
  }
  return choices;
}();

// The 16 weights that share a table are every fourth one from `units`.
uint8_t BestTable(const uint8_t* units) {
  std::array<uint16_t, Codebook::kTables> errors{};
  for (int64_t i = 0; i < kInt4Run; i += 4) {
    for (int table = 0; table < Codebook::kTables; ++table)
      errors[table] += kChoices[units[i]].squared_error[table];
  }
  // With the table in the low bits, the search has no branch to mispredict.
  int32_t best = INT32_MAX;
  for (int table = 0; table < Codebook::kTables; ++table)
    best = std::min(best, errors[table] * Codebook::kTables + table);
  return static_cast<uint8_t>(best % Codebook::kTables);
}

// The step that gives the weights the spread that the tables were fitted to.
// The sum is in integers, so that every CPU gets the same one.
float StepFor(std::span<const float> values) {
  const float fine_step = LargestMagnitude(values) / 127;
  int8_t codes[kLongestBlock];
  RoundToInt8(values, fine_step, codes);
  int32_t squares = 0;
  for (size_t i = 0; i < values.size(); ++i) squares += codes[i] * codes[i];
  const float deviation = std::sqrt(static_cast<float>(squares) /
                                    static_cast<float>(values.size()));
  // The second term cuts no weight by more than a fifth.
  return fine_step * std::max(deviation / kDeviation, 0.8F);
}

void RoundBlock(const ColumnGuard& guard, std::span<float> values,
                BlockParts<uint32_t> block) {
  Rotate(values);
  const float step = StepFor(values);
  *block.header = std::bit_cast<uint32_t>(step);
  uint8_t units[kLongestBlock];
  RoundToInt8(values, kStepsPerUnit * step, reinterpret_cast<int8_t*>(units));

  const int64_t runs = std::ssize(values) / kInt4Run;
  uint8_t tables[kLongestBlock / kInt4Run][4];
  for (int64_t run = 0; run < runs; ++run) {
    for (int64_t position = 0; position < 4; ++position) {
      tables[run][position] = BestTable(units + run * kInt4Run + position);
      block.side[run / 2] |= uint32_t{tables[run][position]}
                             << (8 * position + 4 * (run % 2));
    }
  }

  if (guard.active() && std::isnormal(step)) {
    for (float& value : values) value /= step;
    guard.Round(values, [&](int64_t i, float wanted) {
      const int table = tables[i / kInt4Run][i % 4];
      units[i] = static_cast<uint8_t>(
          std::lround(std::clamp(wanted / kStepsPerUnit, -127.0F, 127.0F)));
      return kInt4Codebook.Value(table, kChoices[units[i]].code[table]);
    });
  }

  auto* bytes = reinterpret_cast<uint8_t*>(block.codes);
  for (int64_t word = 0; word < runs * kInt4Run / 8; ++word) {
    for (int64_t position = 0; position < 4; ++position) {
      const int table = tables[word / (kInt4Run / 8)][position];
      const uint8_t* first = units + 8 * word + position;
      bytes[4 * word + position] =
          kChoices[first[0]].code[table] | kChoices[first[4]].code[table] << 4;
    }
  }
}

}  // namespace

void RoundToInt4(const Band& band) {
  const ColumnGuard guard(band);
  band.ForEachRow([&](std::span<float> values, BlockParts<uint32_t> block) {
    RoundBlock(guard, values, block);
  });
}

}  // namespace moe
