// What a model's `quantization_config` says that its tensors do not.

#ifndef MOE_PRETRAINED_QUANTIZATION_H_
#define MOE_PRETRAINED_QUANTIZATION_H_

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "json/value.h"
#include "moe/config/config.h"
#include "moe/formats/codebooks.h"
#include "moe/pretrained/matrix.h"

namespace moe::pretrained {

inline constexpr Tile kMxTile = {1, kMxfp4Group};
// A side that no matrix reaches.
inline constexpr int64_t kWhole = 4 * kLargestWidth;

struct Quantization {
  // Their tensors have the same names, and other contents.
  enum class QWeights : uint8_t { kNone, kAwq, kGptq, kGptqV2 };

  // Refuses a method that moekit cannot read, by name.
  static absl::StatusOr<Quantization> FromConfig(const Json::Value& config);

  int BitsOf(std::string_view module) const;

  // Any matrix may have any of these.
  std::vector<Tile> tiles;
  // Of packed codes, unless a module has its own or its shape says otherwise.
  int bits = 4;
  std::map<std::string, int, std::less<>> bits_by_module;
  QWeights qweights = QWeights::kNone;
  bool has_int8 = false;    // Else signed bytes hold pairs of E2M1 codes.
  bool asymmetric = false;  // Every matrix of integers has zero points.
  bool scattered = false;   // A group's columns need not be neighbours.
};

}  // namespace moe::pretrained

#endif  // MOE_PRETRAINED_QUANTIZATION_H_
