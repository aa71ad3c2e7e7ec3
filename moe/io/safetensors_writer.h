// Writes a safetensors file, whole or not at all. Tensors are declared first
// and produce their bytes during Write(), so they need not all be in memory.

#ifndef MOE_IO_SAFETENSORS_WRITER_H_
#define MOE_IO_SAFETENSORS_WRITER_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <ranges>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "moe/io/element_type.h"
#include "moe/io/output_file.h"
#include "moe/io/safetensors_reader.h"

namespace moe {

class SafetensorsWriter {
 public:
  // Appends exactly the tensor's bytes.
  using Source = std::function<absl::Status(OutputFile&)>;

  void Add(std::string name, ElementType type, Shape shape, Source source);

  // `values`, such as a vector or a span, is borrowed until Write() returns.
  template <std::ranges::contiguous_range Values>
    requires std::ranges::borrowed_range<Values>
  void Add(std::string name, Shape shape, Values&& values) {
    using T = std::ranges::range_value_t<Values>;
    static_assert(ElementTypeOf<T>() != ElementType::kOther);
    Add(std::move(name), ElementTypeOf<T>(), std::move(shape),
        [data = std::ranges::data(values),
         bytes = std::ranges::ssize(values) * int64_t{sizeof(T)}](
            OutputFile& file) { return file.Write(data, bytes); });
  }

  void SetMetadata(const std::string& key, std::string value) {
    metadata_[key] = std::move(value);
  }

  const std::map<std::string, std::string>& metadata() const {
    return metadata_;
  }

  // Makes Write() refuse to replace a safetensors file that lacks the metadata
  // key `mark`, or that has a key, or a tensor's name up to its first dot,
  // which the new file would not have. Such a file is not an older copy of this
  // one.
  void ReplaceOnlyItsOwnKind(std::string mark) { mark_ = std::move(mark); }

  // The same declarations always give the same bytes.
  absl::Status Write(const std::filesystem::path& path) const;

 private:
  struct Entry {
    StoredTensor tensor;
    Source source;
  };

  absl::StatusOr<std::string> Header() const;
  absl::Status CheckNothingIsLost(const std::filesystem::path& path) const;

  // Wider types first, which aligns every tensor.
  std::multimap<int64_t, Entry, std::greater<>> entries_;
  std::map<std::string, std::string> metadata_;
  std::string mark_;
};

}  // namespace moe

#endif  // MOE_IO_SAFETENSORS_WRITER_H_
