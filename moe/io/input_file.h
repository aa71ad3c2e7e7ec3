// A regular file that any number of threads read at any offsets. Errors name
// the file.

#ifndef MOE_IO_INPUT_FILE_H_
#define MOE_IO_INPUT_FILE_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"

namespace moe {

class InputFile {
 public:
  static absl::StatusOr<std::shared_ptr<const InputFile>> Open(
      const std::filesystem::path& path);

  // Takes over `descriptor`.
  InputFile(std::string path, int descriptor)
      : path_(std::move(path)), descriptor_(descriptor) {}
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  // Reads all of `bytes`, or fails.
  absl::Status Read(int64_t offset, int64_t bytes, void* to) const;
  // Has the system start to read them, and does not wait.
  void ReadAhead(int64_t offset, int64_t bytes) const;

  const std::string& path() const { return path_; }
  int64_t bytes() const { return bytes_; }

 private:
  std::string path_;
  int descriptor_;
  int64_t bytes_ = 0;
};

// An error if `path` holds Git LFS's stand-in for a large file.
absl::Status RefuseLfsPointer(const std::filesystem::path& path);

}  // namespace moe

#endif  // MOE_IO_INPUT_FILE_H_
