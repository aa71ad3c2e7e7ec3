// Reads the header of a GGUF file, or those of all the parts of a split one.
// Errors name the file, and the key or the tensor.

#ifndef MOE_IO_GGUF_READER_H_
#define MOE_IO_GGUF_READER_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/base/arena.h"
#include "moe/formats/format.h"
#include "moe/io/input_file.h"

namespace moe {

struct GgufTensor {
  // The format that keeps its values. An error names a type that has none, or
  // says that the tensor is not whole.
  absl::StatusOr<Format> CheckedFormat() const;

  // Stores rows, counted through all but the last dimension, in `format`: f32,
  // or CheckedFormat(), which must have succeeded.
  absl::Status ReadRows(int64_t first, int64_t count, const Format& format,
                        uint32_t* words, Arena& scratch) const;
  // Starts to read such rows in the background.
  void ReadAhead(int64_t first, int64_t count) const;

  absl::Status Error(std::string_view what) const;

  std::string name;
  std::vector<int64_t> shape;  // The outermost first, unlike in the file.
  int64_t type = 0;            // ggml's number for it.
  std::shared_ptr<const InputFile> file;
  int64_t offset = 0;
};

class GgufReader {
 public:
  using Tensors = std::map<std::string, GgufTensor, std::less<>>;

  // Whether the file starts like one, or is named like one.
  static bool Recognizes(const std::filesystem::path& path);
  // By their names, all the parts of the file that `path` is a part of.
  static std::vector<std::filesystem::path> Parts(
      const std::filesystem::path& path);

  // `path` is any of the parts.
  static absl::StatusOr<GgufReader> Open(const std::filesystem::path& path);

  // Of the first part, which has the keys.
  const std::string& path() const { return path_; }
  const Tensors& tensors() const { return tensors_; }

  // Without a `fallback`, the key is required. A bool is 0 or 1.
  absl::StatusOr<double> Number(std::string_view key,
                                std::optional<double> fallback = {}) const;
  // A whole number from 0 to 2^31 - 1.
  absl::StatusOr<int64_t> Count(std::string_view key,
                                std::optional<int64_t> fallback = {}) const;
  absl::StatusOr<std::string> Text(std::string_view key) const;

 private:
  // Arrays and long strings are passed over, and have neither.
  struct Value {
    std::optional<double> number;
    std::optional<std::string> text;
  };

  absl::Status Read(const std::filesystem::path& path);

  std::string path_;
  std::map<std::string, Value, std::less<>> values_;
  Tensors tensors_;
};

}  // namespace moe

#endif  // MOE_IO_GGUF_READER_H_
