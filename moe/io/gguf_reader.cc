#include "moe/io/gguf_reader.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "moe/base/status.h"
#include "moe/formats/ggml_type.h"

namespace moe {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMagic = "GGUF";
constexpr uint64_t kLongestHeader = 256 << 20;
constexpr uint64_t kMostEntries = 1 << 16;  // Keys, or tensors, of all parts.
constexpr uint64_t kLongestText = 1024;
constexpr uint64_t kMostDimensions = 4;
// So that sizes in bytes, and their sums, cannot overflow.
constexpr uint64_t kLargestSize = uint64_t{1} << 48;

// The types of a key's value.
constexpr uint32_t kString = 8;
constexpr uint32_t kArray = 9;
constexpr uint64_t kValueBytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

// For errors. The gaps are those that have formats, or are no longer used.
constexpr std::pair<int64_t, const char*> kOtherTypes[] = {
    {3, "Q4_1"},   {6, "Q5_0"},     {7, "Q5_1"},    {9, "Q8_1"},
    {15, "Q8_K"},  {16, "IQ2_XXS"}, {17, "IQ2_XS"}, {18, "IQ3_XXS"},
    {19, "IQ1_S"}, {21, "IQ3_S"},   {22, "IQ2_S"},  {24, "I8"},
    {25, "I16"},   {26, "I32"},     {27, "I64"},    {28, "F64"},
    {29, "IQ1_M"}, {34, "TQ1_0"},   {35, "TQ2_0"},  {40, "NVFP4"},
    {41, "Q1_0"},  {42, "Q2_0"}};

std::string TypeName(int64_t type) {
  for (const auto& [id, name] : kOtherTypes) {
    if (id == type) return name;
  }
  return absl::StrCat("number ", type);
}

// The bytes of a header, in order.
class Cursor {
 public:
  explicit Cursor(const InputFile& file) : file_(file) {}

  int64_t position() const { return position_; }

  absl::Status Skip(uint64_t bytes) {
    if (bytes > static_cast<uint64_t>(file_.bytes() - position_)) {
      return absl::DataLossError(
          absl::StrCat("the header needs ", bytes, " bytes at ", position_,
                       ", but the file has ", file_.bytes()));
    }
    if (position_ + bytes > kLongestHeader)
      return Invalid("the header is longer than 256 MiB");
    position_ += static_cast<int64_t>(bytes);
    return absl::OkStatus();
  }

  // At most kLongestText. They last until the next call.
  absl::StatusOr<std::string_view> Take(uint64_t bytes) {
    constexpr int64_t kBufferBytes = 64 << 10;
    const int64_t first = position_;
    MOE_RETURN_IF_ERROR(Skip(bytes));
    if (position_ > start_ + std::ssize(buffer_)) {
      start_ = first;
      buffer_.resize(std::min(kBufferBytes, file_.bytes() - first));
      MOE_RETURN_IF_ERROR(
          file_.Read(first, std::ssize(buffer_), buffer_.data()));
    }
    return std::string_view(buffer_).substr(first - start_, bytes);
  }

  absl::StatusOr<uint64_t> Unsigned(
      uint64_t bytes, std::string_view what = "",
      uint64_t most = std::numeric_limits<uint64_t>::max()) {
    MOE_ASSIGN_OR_RETURN(const std::string_view taken, Take(bytes));
    uint64_t value = 0;
    std::memcpy(&value, taken.data(), bytes);
    if (value <= most) return value;
    return Invalid(what, " is ", value, ", but may be at most ", most);
  }

  absl::StatusOr<std::string> Name() {
    MOE_ASSIGN_OR_RETURN(const uint64_t length,
                         Unsigned(8, "the length of a name", kLongestText));
    MOE_ASSIGN_OR_RETURN(const std::string_view name, Take(length));
    return std::string(name);
  }

  absl::StatusOr<uint64_t> ValueType() {
    return Unsigned(4, "its type", std::size(kValueBytes) - 1);
  }

 private:
  const InputFile& file_;
  int64_t position_ = 0;
  int64_t start_ = 0;
  std::string buffer_;
};

double NumberOf(uint64_t type, uint64_t bits) {
  switch (type) {
    case 1:
      return static_cast<int8_t>(bits);
    case 3:
      return static_cast<int16_t>(bits);
    case 5:
      return static_cast<int32_t>(bits);
    case 6:
      return std::bit_cast<float>(static_cast<uint32_t>(bits));
    case 11:
      return static_cast<double>(static_cast<int64_t>(bits));
    case 12:
      return std::bit_cast<double>(bits);
    default:
      return static_cast<double>(bits);
  }
}

absl::Status SkipArray(Cursor& cursor) {
  MOE_ASSIGN_OR_RETURN(const uint64_t type, cursor.ValueType());
  if (type == kArray) return Invalid("it is an array of arrays");
  MOE_ASSIGN_OR_RETURN(const uint64_t count,
                       cursor.Unsigned(8, "its length", kLongestHeader));
  for (uint64_t i = 0; type == kString && i < count; ++i) {
    MOE_ASSIGN_OR_RETURN(const uint64_t length, cursor.Unsigned(8));
    MOE_RETURN_IF_ERROR(cursor.Skip(length));
  }
  return cursor.Skip(count * kValueBytes[type]);
}

absl::Status ReadValue(Cursor& cursor, std::optional<double>& number,
                       std::optional<std::string>& text) {
  MOE_ASSIGN_OR_RETURN(const uint64_t type, cursor.ValueType());
  if (type == kArray) return SkipArray(cursor);
  MOE_ASSIGN_OR_RETURN(
      const uint64_t bits,
      cursor.Unsigned(type == kString ? 8 : kValueBytes[type]));
  if (type != kString) {
    number = NumberOf(type, bits);
    return absl::OkStatus();
  }
  if (bits > kLongestText) return cursor.Skip(bits);
  MOE_ASSIGN_OR_RETURN(text, cursor.Take(bits));
  return absl::OkStatus();
}

absl::Status ReadPlace(Cursor& cursor, GgufTensor& tensor) {
  MOE_ASSIGN_OR_RETURN(
      const uint64_t dimensions,
      cursor.Unsigned(4, "its number of dimensions", kMostDimensions));
  tensor.shape.assign(std::max<uint64_t>(dimensions, 1), 1);
  uint64_t room = kLargestSize;
  for (uint64_t i = dimensions; i > 0; --i) {
    MOE_ASSIGN_OR_RETURN(const uint64_t length,
                         cursor.Unsigned(8, "a dimension", room));
    room /= std::max<uint64_t>(length, 1);
    tensor.shape[i - 1] = static_cast<int64_t>(length);
  }
  MOE_ASSIGN_OR_RETURN(tensor.type, cursor.Unsigned(4));
  MOE_ASSIGN_OR_RETURN(tensor.offset,
                       cursor.Unsigned(8, "its offset", kLargestSize));
  return absl::OkStatus();
}

absl::Status CheckMagicAndVersion(Cursor& cursor) {
  const absl::StatusOr<std::string_view> magic = cursor.Take(kMagic.size());
  if (!magic.ok() || *magic != kMagic)
    return Invalid("not a GGUF file: it does not start with \"GGUF\"");
  MOE_ASSIGN_OR_RETURN(const uint64_t version, cursor.Unsigned(4));
  if (version == 2 || version == 3) return absl::OkStatus();
  if (version > 0 && version % (1 << 24) == 0)
    return Invalid("it is big-endian, which is not supported");
  return Invalid("its GGUF version is ", version, ", but must be 2 or 3");
}

std::string Quoted(std::string_view kind, std::string_view name) {
  return absl::StrCat(kind, " \"", name, "\"");
}

}  // namespace

absl::Status GgufTensor::Error(std::string_view what) const {
  return Invalid(file->path(), ": ", Quoted("tensor", name), " ", what);
}

absl::StatusOr<Format> GgufTensor::CheckedFormat() const {
  const std::optional<GgmlRows> rows = GgmlRows::Of(type);
  if (!rows) {
    return absl::UnimplementedError(
        Error(absl::StrCat("has the type ", TypeName(type),
                           ", which is not supported"))
            .message());
  }
  if (shape.back() == 0 || shape.back() % rows->granule() != 0) {
    return Error(absl::StrCat("has rows of ", shape.back(),
                              " weights, but a block of ",
                              rows->format().name(), " has ", rows->granule()));
  }
  int64_t weights = 1;
  for (const int64_t length : shape) weights *= length;
  const int64_t end = offset + rows->Bytes(weights);
  if (end <= file->bytes()) return rows->format();
  return absl::UnavailableError(
      Error(absl::StrCat("ends at byte ", end, ", but the file has ",
                         file->bytes(), "; is its download unfinished?"))
          .message());
}

void GgufTensor::ReadAhead(int64_t first, int64_t count) const {
  const int64_t row_bytes = GgmlRows::Of(type).value().Bytes(shape.back());
  file->ReadAhead(offset + first * row_bytes, count * row_bytes);
}

absl::Status GgufTensor::ReadRows(int64_t first, int64_t count,
                                  const Format& format, uint32_t* words,
                                  Arena& scratch) const {
  const Arena::Scope scope(scratch);
  const GgmlRows rows = GgmlRows::Of(type).value();
  const int64_t cols = shape.back();
  const auto bytes = scratch.Allocate<std::byte>(count * rows.Bytes(cols));
  MOE_RETURN_IF_ERROR(file->Read(offset + first * rows.Bytes(cols),
                                 std::ssize(bytes), bytes.data()));
  if (format == rows.format()) {
    rows.Import(bytes.data(), count, cols, words);
    return absl::OkStatus();
  }
  const auto stored = scratch.Allocate<uint32_t>(rows.format().RowWords(cols));
  for (int64_t row = 0; row < count; ++row) {
    rows.Import(&bytes[row * rows.Bytes(cols)], 1, cols, stored.data());
    rows.format().Decode(
        stored.data(),
        std::span(reinterpret_cast<float*>(words) + row * cols, cols));
  }
  return absl::OkStatus();
}

bool GgufReader::Recognizes(const fs::path& path) {
  const auto file = InputFile::Open(path);
  if (!file.ok()) return false;
  std::string start(kMagic.size(), ' ');
  return path.extension() == ".gguf" ||
         ((*file)->Read(0, std::ssize(start), start.data()).ok() &&
          start == kMagic);
}

std::vector<fs::path> GgufReader::Parts(const fs::path& path) {
  constexpr size_t kLength = std::size("-00001-of-00002.gguf") - 1;
  const std::string name = path.string();
  if (name.size() < kLength) return {path};
  const std::string stem = name.substr(0, name.size() - kLength);
  int count = 0;
  if (!absl::SimpleAtoi(name.substr(name.size() - 10, 5), &count))
    return {path};
  std::vector<fs::path> parts;
  for (int i = 1; i <= count; ++i)
    parts.emplace_back(absl::StrFormat("%s-%05d-of-%05d.gguf", stem, i, count));
  return std::ranges::count(parts, path) == 1 ? parts : std::vector{path};
}

absl::StatusOr<GgufReader> GgufReader::Open(const fs::path& path) {
  const std::vector<fs::path> parts = Parts(path);
  GgufReader whole;
  for (int64_t i = 0; i < std::ssize(parts); ++i) {
    GgufReader later;
    GgufReader& part = i == 0 ? whole : later;
    MOE_RETURN_IF_ERROR(part.Read(parts[i]));
    MOE_ASSIGN_OR_RETURN(const int64_t number, part.Count("split.no", 0));
    MOE_ASSIGN_OR_RETURN(int64_t count, part.Count("split.count", 1));
    count = std::max<int64_t>(count, 1);  // A merged file has 0.
    if (number != i || count != std::ssize(parts)) {
      return Invalid(part.path_, ": it holds part ", number + 1, " of ", count,
                     ", so its name must end in ",
                     absl::StrFormat("-%05d-of-%05d.gguf", number + 1, count));
    }
    whole.tensors_.merge(later.tensors_);
    if (!later.tensors_.empty())
      return later.tensors_.begin()->second.Error("is in two parts");
    if (whole.tensors_.size() > kMostEntries)
      return Invalid(part.path_, ": more than ", kMostEntries, " tensors");
  }
  return whole;
}

absl::Status GgufReader::Read(const fs::path& path) {
  MOE_ASSIGN_OR_RETURN(const auto file, InputFile::Open(path));
  MOE_RETURN_IF_ERROR(RefuseLfsPointer(path));
  path_ = file->path();
  Cursor cursor(*file);
  const auto read_entries = [&]() -> absl::Status {
    MOE_RETURN_IF_ERROR(CheckMagicAndVersion(cursor));
    MOE_ASSIGN_OR_RETURN(
        const uint64_t tensors,
        cursor.Unsigned(8, "the number of tensors", kMostEntries));
    MOE_ASSIGN_OR_RETURN(
        const uint64_t keys,
        cursor.Unsigned(8, "the number of keys", kMostEntries));
    for (uint64_t i = 0; i < keys + tensors; ++i) {
      MOE_ASSIGN_OR_RETURN(const std::string name, cursor.Name());
      const std::string entry = Quoted(i < keys ? "key" : "tensor", name);
      if (i < keys ? values_.contains(name) : tensors_.contains(name))
        return Invalid(entry, " is there twice");
      if (i < keys) {
        Value& value = values_[name];
        MOE_RETURN_IF_ERROR(
            Within(entry, ReadValue(cursor, value.number, value.text)));
      } else {
        GgufTensor& tensor = tensors_[name] = {.name = name, .file = file};
        MOE_RETURN_IF_ERROR(Within(entry, ReadPlace(cursor, tensor)));
      }
    }
    return absl::OkStatus();
  };
  MOE_RETURN_IF_ERROR(Within(path_, read_entries()));
  MOE_ASSIGN_OR_RETURN(const int64_t alignment, Count("general.alignment", 32));
  if (!std::has_single_bit(static_cast<uint64_t>(alignment))) {
    return Invalid(path_, ": key \"general.alignment\" is ", alignment,
                   ", but must be a power of two");
  }
  for (auto& [name, tensor] : tensors_)
    tensor.offset += RoundUp(cursor.position(), alignment);
  return absl::OkStatus();
}

absl::StatusOr<double> GgufReader::Number(
    std::string_view key, std::optional<double> fallback) const {
  const auto found = values_.find(key);
  if (found == values_.end() && fallback) return *fallback;
  if (found != values_.end() && found->second.number)
    return *found->second.number;
  return Invalid(path_, ": ", Quoted("key", key),
                 found == values_.end() ? " is missing" : " must be a number");
}

absl::StatusOr<int64_t> GgufReader::Count(
    std::string_view key, std::optional<int64_t> fallback) const {
  MOE_ASSIGN_OR_RETURN(const double number, Number(key, fallback));
  constexpr int32_t kMost = std::numeric_limits<int32_t>::max();
  if (number >= 0 && number <= kMost && number == std::floor(number))
    return static_cast<int64_t>(number);
  return Invalid(path_, ": ", Quoted("key", key), " is ", number,
                 ", but must be a whole number from 0 to ", kMost);
}

absl::StatusOr<std::string> GgufReader::Text(std::string_view key) const {
  const auto found = values_.find(key);
  if (found != values_.end() && found->second.text) return *found->second.text;
  return Invalid(
      path_, ": ", Quoted("key", key),
      found == values_.end() ? " is missing" : " must be a short string");
}

}  // namespace moe
