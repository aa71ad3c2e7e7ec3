// JSON text to values and back.

#ifndef MOE_CONFIG_JSON_H_
#define MOE_CONFIG_JSON_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "json/value.h"

namespace moe {

// The shard index of a model with a trillion parameters takes about 20 MB.
inline constexpr int64_t kLargestJson = 256 << 20;

// Accepts comments, trailing commas, a byte-order mark and Python's NaN and
// Infinity. Refuses repeated keys, trailing text, deep nesting and millions of
// values.
absl::StatusOr<Json::Value> ParseJson(std::string_view text,
                                      int64_t most_bytes = kLargestJson);

// Errors name the file.
absl::StatusOr<Json::Value> ReadJsonFile(const std::filesystem::path& path,
                                         int64_t most_bytes = kLargestJson);

// On one line, or indented.
std::string ToJsonText(const Json::Value& value, bool indented = false);

// For a message: the same, cut short if it is long.
std::string Excerpt(const Json::Value& value);

}  // namespace moe

#endif  // MOE_CONFIG_JSON_H_
