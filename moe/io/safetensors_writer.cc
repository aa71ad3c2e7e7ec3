#include "moe/io/safetensors_writer.h"

#include <cstdint>
#include <filesystem>
#include <set>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "moe/base/status.h"
#include "moe/base/tensor.h"
#include "moe/config/json.h"

namespace moe {
namespace {

Json::Value ListOf(const Shape& numbers) {
  Json::Value list = Json::arrayValue;
  for (const int64_t number : numbers) list.append(number);
  return list;
}

std::string_view FirstPart(std::string_view name) {
  return name.substr(0, name.find('.'));
}

}  // namespace

void SafetensorsWriter::Add(std::string name, ElementType type, Shape shape,
                            Source source) {
  StoredTensor tensor{std::move(name), type, std::move(shape)};
  tensor.bytes = tensor.size() * SizeOf(type);
  entries_.emplace(SizeOf(type), Entry{std::move(tensor), std::move(source)});
}

absl::StatusOr<std::string> SafetensorsWriter::Header() const {
  Json::Value header = Json::objectValue;
  for (const auto& [key, value] : metadata_)
    header["__metadata__"][key] = value;
  int64_t offset = 0;
  for (const auto& [width, entry] : entries_) {
    const StoredTensor& tensor = entry.tensor;
    if (header.isMember(tensor.name)) {
      return Invalid("two tensors are named \"", tensor.name, "\"");
    }
    Json::Value& json = header[tensor.name];
    json["dtype"] = std::string(NameOf(tensor.type));
    json["shape"] = ListOf(tensor.shape);
    json["data_offsets"] = ListOf({offset, offset + tensor.bytes});
    offset += tensor.bytes;
  }
  std::string text = ToJsonText(header);
  const int64_t length = RoundUp(std::ssize(text), sizeof length);
  text.resize(length, ' ');
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) +
         text;
}

absl::Status SafetensorsWriter::CheckNothingIsLost(
    const std::filesystem::path& path) const {
  std::error_code ignored;
  if (mark_.empty() || !std::filesystem::is_regular_file(path, ignored))
    return absl::OkStatus();
  const absl::StatusOr<SafetensorsReader> old = SafetensorsReader::Open(path);
  if (!old.ok()) return absl::OkStatus();
  const auto refuse = [&](std::string_view lost) {
    return Invalid(
        path.string(), " holds \"", lost,
        "\", which would be lost; choose another name, or delete it");
  };
  std::set<std::string_view> kept;
  if (old->metadata().contains(mark_)) {
    for (const auto& [key, value] : old->metadata()) {
      if (!metadata_.contains(key)) return refuse(key);
    }
    for (const auto& [width, entry] : entries_)
      kept.insert(FirstPart(entry.tensor.name));
  }
  for (const auto& [name, tensor] : old->tensors()) {
    if (!kept.contains(FirstPart(name))) return refuse(name);
  }
  return absl::OkStatus();
}

absl::Status SafetensorsWriter::Write(const std::filesystem::path& path) const {
  return CatchFailures([&]() -> absl::Status {
    MOE_ASSIGN_OR_RETURN(const std::string header, Header());
    MOE_RETURN_IF_ERROR(CheckNothingIsLost(path));
    MOE_ASSIGN_OR_RETURN(OutputFile file, OutputFile::Create(path));
    MOE_RETURN_IF_ERROR(file.Write(header.data(), std::ssize(header)));
    for (const auto& [width, entry] : entries_) {
      const int64_t start = file.bytes();
      MOE_RETURN_IF_ERROR(entry.source(file));
      if (file.bytes() - start != entry.tensor.bytes) {
        return Invalid("tensor \"", entry.tensor.name, "\" of shape ",
                       ShapeText(entry.tensor.shape), " takes ",
                       entry.tensor.bytes, " bytes, but got ",
                       file.bytes() - start);
      }
    }
    return file.Commit();
  });
}

}  // namespace moe
