#include "moe/config/json.h"

#include <cerrno>
#include <cstddef>
#include <filesystem>
#include <fstream>
#include <memory>
#include <string>
#include <string_view>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "json/reader.h"
#include "json/writer.h"
#include "moe/base/status.h"

namespace moe {
namespace {

constexpr int kDeepestNesting = 64;
// The shard index of a model with a trillion parameters takes about 20 MB.
constexpr size_t kLargestFile = 256 << 20;

std::string OnOneLine(const std::string& text) {
  return absl::StrJoin(
      absl::StrSplit(text, absl::ByAnyChar("*\r\n "), absl::SkipEmpty()), " ");
}

absl::StatusOr<std::string> ReadText(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text;
  char chunk[1 << 16];
  while (file.read(chunk, sizeof chunk).gcount() > 0) {
    text.append(chunk, file.gcount());
    if (text.size() > kLargestFile) {
      return Invalid("over ", kLargestFile >> 20,
                     " MiB, too large for a JSON file");
    }
  }
  if (!file.eof()) return absl::ErrnoToStatus(errno, "cannot read");
  return text;
}

}  // namespace

absl::StatusOr<Json::Value> ParseJson(std::string_view text) {
  Json::CharReaderBuilder builder;
  builder["collectComments"] = false;
  builder["allowSpecialFloats"] = true;
  builder["rejectDupKeys"] = true;
  builder["failIfExtra"] = true;
  builder["stackLimit"] = kDeepestNesting;
  const std::unique_ptr<Json::CharReader> reader(builder.newCharReader());
  Json::Value value;
  std::string errors;
  try {
    if (reader->parse(text.data(), text.data() + text.size(), &value, &errors))
      return value;
  } catch (const Json::Exception& error) {
    errors = error.what();
  }
  return Invalid("not valid JSON in UTF-8: ", OnOneLine(errors));
}

absl::StatusOr<Json::Value> ReadJsonFile(const std::filesystem::path& path) {
  const absl::StatusOr<std::string> text = ReadText(path);
  absl::StatusOr<Json::Value> value =
      text.ok() ? ParseJson(*text) : text.status();
  MOE_RETURN_IF_ERROR(Within(path.string(), value.status()));
  return value;
}

std::string ToJsonText(const Json::Value& value, bool indented) {
  Json::StreamWriterBuilder builder;
  builder["indentation"] = indented ? "  " : "";
  builder["useSpecialFloats"] = true;
  builder["emitUTF8"] = true;
  builder["precision"] = 15;  // Prints 0.001 as typed, and any f32 exactly.
  return Json::writeString(builder, value);
}

}  // namespace moe
