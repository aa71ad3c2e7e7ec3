#include "moe/config/json.h"

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <memory>
#include <string>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "json/reader.h"
#include "json/writer.h"
#include "moe/base/status.h"

namespace moe {
namespace {

constexpr int kDeepestNesting = 64;
// Each takes about 100 bytes once it is parsed, however short its text.
constexpr int64_t kMostValues = 2'000'000;
constexpr size_t kNone = std::string_view::npos;

std::string Shortened(const std::string& text, size_t longest) {
  if (text.size() <= longest) return text;
  // Not within a character.
  while (longest > 0 && (text[longest] & 0xC0) == 0x80) --longest;
  return text.substr(0, longest) + "...";
}

absl::Status NotJson(const std::string& problem) {
  constexpr size_t kLongest = 300;
  return Invalid("not valid JSON in UTF-8: ",
                 absl::StrJoin(absl::StrSplit(Shortened(problem, kLongest),
                                              absl::ByAnyChar("*\r\n "),
                                              absl::SkipEmpty()),
                               " "));
}

absl::Status NotJsonAt(std::string_view text, size_t at,
                       std::string_view problem) {
  const std::string_view before = text.substr(0, at);
  return NotJson(absl::StrCat("Line ", std::ranges::count(before, '\n') + 1,
                              ", Column ", at - before.rfind('\n'), " ",
                              problem));
}

// The position of the closing quote, or the end of the text.
size_t EndOfString(std::string_view text, size_t opening) {
  size_t at = opening + 1;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return at;
}

// 0 if `text` does not start with a whole comment.
size_t CommentLength(std::string_view text) {
  if (text.starts_with("//"))
    return std::min(text.find_first_of("\r\n"), text.size());
  const size_t close = text.starts_with("/*") ? text.find("*/", 2) : kNone;
  return close == kNone ? 0 : close + 2;
}

// Such as a Markdown fence, a curly quote or a space that does not break.
std::string Unexpected(std::string_view rest) {
  constexpr size_t kShown = 8;
  return absl::StrCat("Unexpected text: ",
                      absl::CHexEscape(rest.substr(0, kShown)));
}

// JsonCpp takes comments in some places only, and after one it takes anything
// for a comma. It reads a lone "-" as 0 and a NUL as the end. Built by Bazel,
// it aborts on deep nesting. So it is given text with none of these, and with
// the same lines and columns.
absl::StatusOr<std::string> Screened(std::string_view text) {
  if (const size_t at = text.find('\0'); at != kNone)
    return NotJsonAt(text, at, "A NUL byte, as in UTF-16 or a binary file.");
  absl::ConsumePrefix(&text, "\xEF\xBB\xBF");
  std::string screened(text);
  int64_t values = 0;
  int64_t depth = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    depth += (c == '[' || c == '{') - (c == ']' || c == '}');
    if (depth > kDeepestNesting)
      return Invalid("the JSON is nested over ", kDeepestNesting, " deep");
    if (c == '"') {
      at = EndOfString(text, at);
    } else if (c == '/') {
      const size_t end = at + CommentLength(text.substr(at));
      if (end == at)
        return NotJsonAt(text, at, "A comment needs //, or /* and */.");
      for (; at < end; ++at) {
        if (text[at] != '\n' && text[at] != '\r') screened[at] = ' ';
      }
      --at;
    } else if (c == '-') {
      if (text.substr(at + 1, 1).find_first_of("0123456789.I") == kNone)
        return NotJsonAt(text, at, "'-' is not a number.");
    } else if ((c == ',' || c == '[' || c == '{') && ++values > kMostValues) {
      return Invalid("holds over ", kMostValues, " JSON values");
    } else if (c == '`' || c == '\'' || c == '#' || !absl::ascii_isascii(c)) {
      return NotJsonAt(text, at, Unexpected(text.substr(at)));
    }
  }
  if (absl::StripAsciiWhitespace(screened).empty())
    return NotJson("It is empty.");
  return screened;
}

// Stops soon after `most_bytes`, since a device or a pipe may have no end.
absl::StatusOr<std::string> ReadText(const std::filesystem::path& path,
                                     int64_t most_bytes) {
  std::ifstream file(path, std::ios::binary);
  std::string text;
  char chunk[1 << 16];
  while (file.read(chunk, sizeof chunk).gcount() > 0) {
    text.append(chunk, file.gcount());
    if (std::ssize(text) > most_bytes) return text;
  }
  if (!file.eof()) return absl::ErrnoToStatus(errno, "cannot read");
  return text;
}

}  // namespace

absl::StatusOr<Json::Value> ParseJson(std::string_view text,
                                      int64_t most_bytes) {
  if (std::ssize(text) > most_bytes)
    return Invalid("too large: over ", most_bytes >> 20, " MiB of JSON");
  MOE_ASSIGN_OR_RETURN(const std::string plain, Screened(text));
  Json::CharReaderBuilder builder;
  builder["allowComments"] = false;
  builder["allowSpecialFloats"] = true;
  builder["rejectDupKeys"] = true;
  builder["failIfExtra"] = true;
  const std::unique_ptr<Json::CharReader> reader(builder.newCharReader());
  Json::Value value;
  std::string errors;
  if (reader->parse(plain.data(), plain.data() + plain.size(), &value, &errors))
    return value;
  return NotJson(errors);
}

absl::StatusOr<Json::Value> ReadJsonFile(const std::filesystem::path& path,
                                         int64_t most_bytes) {
  const absl::StatusOr<std::string> text = ReadText(path, most_bytes);
  absl::StatusOr<Json::Value> value =
      text.ok() ? ParseJson(*text, most_bytes) : text.status();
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

std::string Excerpt(const Json::Value& value) {
  constexpr size_t kLongest = 80;
  return Shortened(ToJsonText(value), kLongest);
}

}  // namespace moe
