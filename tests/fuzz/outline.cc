#include "tests/fuzz/outline.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "moe/config/json.h"
#include "tests/io/files.h"

namespace moe::fuzz {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

constexpr double kLargestTensor = 1 << 16;

void AddTensor(const Words& words, Json::Value& header, std::string& data) {
  if (words.size() < 3 || header.isMember(words[0])) return;
  Json::Value entry;
  entry["dtype"] = words[1];
  entry["shape"] = Json::arrayValue;
  auto bytes = static_cast<double>(SizeOf(ElementTypeNamed(words[1])));
  for (size_t i = 3; i < words.size(); ++i) {
    uint64_t extent = 0;
    if (!absl::SimpleAtoi(words[i], &extent)) continue;
    entry["shape"].append(extent);
    bytes = std::min(bytes * static_cast<double>(extent), 1e30);
  }
  std::string element;
  if (bytes > kLargestTensor || !absl::HexStringToBytes(words[2], &element) ||
      element.empty()) {
    return;
  }
  const size_t end = data.size() + static_cast<size_t>(bytes);
  entry["data_offsets"].append(data.size());
  entry["data_offsets"].append(end);
  while (data.size() < end) data += element;
  data.resize(end);
  header[words[0]] = std::move(entry);
}

// SafetensorsWriter would wait for the disk.
std::string Safetensors(std::string_view lines) {
  Json::Value header = Json::objectValue;
  std::string data;
  for (const std::string_view line : absl::StrSplit(lines, '\n')) {
    const Words parts = absl::StrSplit(line, absl::MaxSplits(' ', 2));
    if (parts.size() < 3 || parts[0] == "__metadata__") continue;
    if (parts[0] == "#") {
      header["__metadata__"][parts[1]] = parts[2];
    } else {
      AddTensor(absl::StrSplit(line, ' '), header, data);
    }
  }
  return files::Framed(ToJsonText(header), data);
}

}  // namespace

std::string Outline(const fs::path& file, std::string_view name) {
  std::string outline = absl::StrCat("\n== ", name, "\n");
  if (file.extension() != ".safetensors") return outline + files::Read(file);
  const SafetensorsReader reader = SafetensorsReader::Open(file).value();
  for (const auto& [key, value] : reader.metadata())
    absl::StrAppend(&outline, "# ", key, " ", value, "\n");
  for (const auto& [key, tensor] : files::ReadTensors(file)) {
    // A row of a hash router's table must not repeat an expert, and GPTQ's
    // groups must rise.
    const bool whole_row =
        (tensor.type == ElementType::kI64 && tensor.shape.size() == 2) ||
        key.ends_with(".g_idx");
    const int64_t count = whole_row ? tensor.shape.back() : 1;
    const std::string element = (tensor.bytes + std::string(8, '\0'))
                                    .substr(0, count * SizeOf(tensor.type));
    absl::StrAppend(&outline, key, " ", NameOf(tensor.type), " ",
                    absl::BytesToHexString(element), " ",
                    absl::StrJoin(tensor.shape, " "), "\n");
  }
  return outline;
}

void WriteOutlined(std::string_view outline, const fs::path& folder) {
  for (const std::string& name : files::List(folder)) fs::remove(folder / name);
  for (const std::string_view file : absl::StrSplit(outline, "\n== ")) {
    const std::pair<std::string, std::string_view> parts =
        absl::StrSplit(file, absl::MaxSplits('\n', 1));
    const auto& [name, content] = parts;
    // Nothing may be written outside the folder.
    if (!name.starts_with("config") && !name.starts_with("model") &&
        !name.starts_with("packed"))
      continue;
    if (name.size() > 100 || name.find('/') != std::string::npos) continue;
    files::Write(folder / name, name.ends_with(".safetensors")
                                    ? Safetensors(content)
                                    : std::string(content));
  }
}

}  // namespace moe::fuzz
