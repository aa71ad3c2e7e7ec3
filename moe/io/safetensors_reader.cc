#include "moe/io/safetensors_reader.h"

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "moe/base/memory.h"
#include "moe/base/status.h"
#include "moe/config/json.h"

namespace moe {
namespace {

constexpr int64_t kLengthBytes = 8;
constexpr int64_t kLargestHeader = 100'000'000;  // The format's own limit.
constexpr int kMostDimensions = 64;              // As in NumPy.
// Of a count or an offset. It leaves room for sums and for element sizes.
constexpr int64_t kLargestNumber = int64_t{1} << 56;

absl::Status Unfinished(int64_t has, int64_t needs) {
  return absl::DataLossError(
      absl::StrCat("truncated, as by an unfinished download: it has ", has,
                   " bytes, but needs at least ", needs));
}

absl::Status NotSafetensors(std::string_view start) {
  std::string_view hint;
  if (absl::StartsWith(start, "GGUF")) hint = " (it is a GGUF file)";
  if (absl::StartsWith(start, "PK")) hint = " (it is a PyTorch or zip archive)";
  if (start == std::string(start.size(), '\0')) {
    hint = " (it starts with zeros, like an unfinished download)";
  }
  return Invalid("not a safetensors file", hint);
}

absl::StatusOr<std::string> HeaderText(const InputFile& file) {
  std::string start(kLengthBytes + 1, '\0');
  if (file.bytes() < std::ssize(start)) {
    return Unfinished(file.bytes(), std::ssize(start));
  }
  int64_t length = 0;
  MOE_RETURN_IF_ERROR(file.Read(0, std::ssize(start), start.data()));
  std::copy_n(start.data(), kLengthBytes, reinterpret_cast<char*>(&length));
  if (length <= 0 || start.back() != '{') return NotSafetensors(start);
  if (length > kLargestHeader) {
    return Invalid("not a safetensors file: its header would take ", length,
                   " bytes, but the format allows ", kLargestHeader);
  }
  if (kLengthBytes + length > file.bytes()) {
    return Unfinished(file.bytes(), kLengthBytes + length);
  }
  std::string text(length, '\0');
  MOE_RETURN_IF_ERROR(file.Read(kLengthBytes, length, text.data()));
  return text;
}

absl::StatusOr<Shape> ReadCounts(const Json::Value& entry, const char* key) {
  const Json::Value& list = entry[key];
  if (list.size() > kMostDimensions)
    return Invalid(key, " has over ", kMostDimensions, " numbers");
  Shape counts;
  for (const Json::Value& count : list) {
    if (!count.isInt64() || count.asInt64() < 0 ||
        count.asInt64() > kLargestNumber) {
      break;
    }
    counts.push_back(count.asInt64());
  }
  if (list.isArray() && counts.size() == list.size()) return counts;
  return Invalid(key, " is ", Excerpt(list), ", not a list of counts");
}

absl::StatusOr<StoredTensor> ReadEntry(const Json::Value& entry) {
  if (!entry.isObject() || !entry["dtype"].isString()) {
    return Invalid("has no dtype");
  }
  StoredTensor tensor{.type = ElementTypeNamed(entry["dtype"].asString())};
  MOE_ASSIGN_OR_RETURN(tensor.shape, ReadCounts(entry, "shape"));
  MOE_ASSIGN_OR_RETURN(const Shape span, ReadCounts(entry, "data_offsets"));
  if (span.size() != 2 || span[0] > span[1]) {
    return Invalid("data_offsets is ", ShapeText(span), ", not [begin, end]");
  }
  tensor.offset = span[0];
  tensor.bytes = span[1] - span[0];
  double bound = 1;
  for (const int64_t extent : tensor.shape) {
    bound *= static_cast<double>(std::max<int64_t>(extent, 1));
  }
  if (bound > kLargestNumber ||
      (tensor.type != ElementType::kOther &&
       tensor.size() * SizeOf(tensor.type) != tensor.bytes)) {
    return Invalid("has ", tensor.bytes, " bytes, which does not fit ",
                   NameOf(tensor.type), " ", ShapeText(tensor.shape));
  }
  return tensor;
}

// The format has the tensors tile the rest of the file.
absl::Status CheckLayout(const SafetensorsReader::ByName<StoredTensor>& tensors,
                         int64_t start, int64_t file_bytes) {
  std::vector<const StoredTensor*> sorted;
  sorted.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) sorted.push_back(&tensor);
  std::ranges::sort(sorted, {}, [](const StoredTensor* tensor) {
    return std::pair(tensor->offset, tensor->bytes);
  });
  int64_t end = start;
  for (const StoredTensor* tensor : sorted) {
    if (tensor->offset != end) {
      return Invalid("damaged: tensor \"", tensor->name,
                     "\" does not start where the one before it ends");
    }
    end += tensor->bytes;
  }
  if (end > file_bytes) return Unfinished(file_bytes, end);
  if (end < file_bytes) {
    return Invalid("damaged: ", file_bytes - end,
                   " bytes follow the last tensor");
  }
  return absl::OkStatus();
}

absl::Status CheckRoom(const StoredTensor& tensor, double bytes_each) {
  return Within(tensor.file->path(),
                CheckMemory(absl::StrCat("tensor \"", tensor.name, "\""),
                            bytes_each * static_cast<double>(tensor.size())));
}

}  // namespace

std::string ShapeText(std::span<const int64_t> shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

int64_t StoredTensor::size() const {
  return std::reduce(shape.begin(), shape.end(), int64_t{1},
                     std::multiplies<>());
}

absl::Status StoredTensor::Read(int64_t first, int64_t count, void* to) const {
  if (type == ElementType::kOther) return Error("has an unsupported dtype");
  if (first < 0 || count < 0 || first + count > size()) {
    return Error(
        absl::StrCat("has ", size(), " elements, not ", first + count));
  }
  return file->Read(offset + first * SizeOf(type), count * SizeOf(type), to);
}

absl::Status StoredTensor::ReadFloats(int64_t first,
                                      std::span<float> to) const {
  const int64_t count = std::ssize(to);
  if (type == ElementType::kF32) return Read(first, count, to.data());
  constexpr int64_t kChunk = 4096;
  alignas(int64_t) char stored[kChunk * sizeof(int64_t)];
  for (int64_t done = 0; done < count; done += kChunk) {
    const int64_t now = std::min(kChunk, count - done);
    MOE_RETURN_IF_ERROR(Read(first + done, now, stored));
    ToFloats(type, stored, to.subspan(done, now));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<float>> StoredTensor::Floats() const {
  MOE_RETURN_IF_ERROR(Read(0, 0, nullptr));
  MOE_RETURN_IF_ERROR(CheckRoom(*this, sizeof(float)));
  std::vector<float> values(size());
  MOE_RETURN_IF_ERROR(ReadFloats(0, values));
  return values;
}

absl::StatusOr<std::vector<int64_t>> StoredTensor::Integers() const {
  if (!IsInteger(type)) {
    return Error(absl::StrCat("is ", NameOf(type), ", but must hold integers"));
  }
  MOE_RETURN_IF_ERROR(CheckRoom(*this, 2 * sizeof(int64_t)));
  std::vector<int64_t> stored(size());
  MOE_RETURN_IF_ERROR(Read(0, size(), stored.data()));
  std::vector<int64_t> values(size());
  ToIntegers(type, stored.data(), values);
  return values;
}

absl::Status StoredTensor::ExpectShape(const Shape& expected) const {
  if (shape == expected) return absl::OkStatus();
  return Error(absl::StrCat("has shape ", ShapeText(shape), ", but must be ",
                            ShapeText(expected)));
}

absl::Status StoredTensor::ExpectType(ElementType expected) const {
  if (type == expected) return absl::OkStatus();
  return Error(
      absl::StrCat("is ", NameOf(type), ", but must be ", NameOf(expected)));
}

absl::Status StoredTensor::Error(std::string_view problem) const {
  return Invalid(file->path(), ": tensor \"", name, "\" ", problem);
}

absl::StatusOr<SafetensorsReader> SafetensorsReader::Open(
    const std::filesystem::path& path) {
  MOE_RETURN_IF_ERROR(RefuseLfsPointer(path));
  SafetensorsReader reader;
  MOE_ASSIGN_OR_RETURN(reader.file_, InputFile::Open(path));
  MOE_RETURN_IF_ERROR(Within(
      reader.path(), CatchFailures([&] { return reader.ReadHeader(); })));
  return reader;
}

absl::Status SafetensorsReader::ReadHeader() {
  MOE_ASSIGN_OR_RETURN(const std::string text, HeaderText(*file_));
  absl::StatusOr<Json::Value> header = ParseJson(text);
  MOE_RETURN_IF_ERROR(Within("damaged header", header.status()));
  Json::Value metadata;
  header->removeMember("__metadata__", &metadata);
  if (!metadata.isNull() && !metadata.isObject()) {
    return Invalid("__metadata__ is not an object");
  }
  for (const std::string& key : metadata.getMemberNames()) {
    if (!metadata[key].isString()) {
      return Invalid("the metadata \"", key, "\" is not a string");
    }
    metadata_[key] = metadata[key].asString();
  }
  const int64_t start = kLengthBytes + std::ssize(text);
  for (auto entry = header->begin(); entry != header->end(); ++entry) {
    absl::StatusOr<StoredTensor> tensor = ReadEntry(*entry);
    if (!tensor.ok()) {
      return Within(absl::StrCat("tensor \"", entry.name(), "\""),
                    tensor.status());
    }
    tensor->name = entry.name();
    tensor->file = file_;
    tensor->offset += start;
    tensors_.emplace(entry.name(), *std::move(tensor));
  }
  return CheckLayout(tensors_, start, file_->bytes());
}

const StoredTensor* SafetensorsReader::Find(std::string_view name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

absl::StatusOr<StoredTensor> SafetensorsReader::Get(
    std::string_view name) const {
  if (const StoredTensor* tensor = Find(name)) return *tensor;
  return absl::NotFoundError(
      absl::StrCat(path(), ": has no tensor \"", name, "\""));
}

absl::StatusOr<std::string> SafetensorsReader::Metadata(
    std::string_view key) const {
  const auto found = metadata_.find(key);
  if (found != metadata_.end()) return found->second;
  return absl::NotFoundError(
      absl::StrCat(path(), ": has no metadata \"", key, "\""));
}

}  // namespace moe
