// JSON text to values and back.

#ifndef MOE_CONFIG_JSON_H_
#define MOE_CONFIG_JSON_H_

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "json/value.h"

namespace moe {

// Accepts comments, trailing commas, a byte-order mark and Python's NaN and
// Infinity. Refuses repeated keys, trailing text and deep nesting.
absl::StatusOr<Json::Value> ParseJson(std::string_view text);

// Errors name the file.
absl::StatusOr<Json::Value> ReadJsonFile(const std::filesystem::path& path);

// On one line, or indented.
std::string ToJsonText(const Json::Value& value, bool indented = false);

}  // namespace moe

#endif  // MOE_CONFIG_JSON_H_
