// Reads safetensors files. Opening reads and checks the header alone; a
// tensor's bytes are read when they are asked for. Everything here is safe from
// many threads, and errors name the file.

#ifndef MOE_IO_SAFETENSORS_READER_H_
#define MOE_IO_SAFETENSORS_READER_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/io/element_type.h"
#include "moe/io/input_file.h"

namespace moe {

using Shape = std::vector<int64_t>;

// Such as "[8, 64]".
std::string ShapeText(std::span<const int64_t> shape);

// A tensor in a file, which it keeps open.
struct StoredTensor {
  int64_t size() const;

  // Elements `first` to `first + count`, in row-major order, as stored.
  absl::Status Read(int64_t first, int64_t count, void* to) const;
  // The same, converted from any type of number.
  absl::Status ReadFloats(int64_t first, std::span<float> to) const;
  absl::StatusOr<std::vector<float>> Floats() const;
  // Refuses a tensor of floats.
  absl::StatusOr<std::vector<int64_t>> Integers() const;

  absl::Status ExpectShape(const Shape& expected) const;
  absl::Status ExpectType(ElementType expected) const;
  // `<file>: tensor "<name>" <problem>`
  absl::Status Error(std::string_view problem) const;

  std::string name;
  ElementType type = ElementType::kOther;
  Shape shape;
  std::shared_ptr<const InputFile> file;
  int64_t offset = 0;  // In the file.
  int64_t bytes = 0;
};

class SafetensorsReader {
 public:
  template <typename T>
  using ByName = std::map<std::string, T, std::less<>>;

  // An unfinished download and a Git LFS pointer are named as such.
  static absl::StatusOr<SafetensorsReader> Open(
      const std::filesystem::path& path);

  // Null if there is no such tensor.
  const StoredTensor* Find(std::string_view name) const;
  // An error instead.
  absl::StatusOr<StoredTensor> Get(std::string_view name) const;
  absl::StatusOr<std::string> Metadata(std::string_view key) const;

  const ByName<StoredTensor>& tensors() const { return tensors_; }
  const ByName<std::string>& metadata() const { return metadata_; }
  const std::string& path() const { return file_->path(); }

 private:
  absl::Status ReadHeader();

  std::shared_ptr<const InputFile> file_;
  ByName<StoredTensor> tensors_;
  ByName<std::string> metadata_;
};

}  // namespace moe

#endif  // MOE_IO_SAFETENSORS_READER_H_
