// A file that appears whole or not at all. Until Commit() succeeds, whatever
// was at the path stays as it was, also after a kill or on a full disk. Errors
// name the file.
//
// A symbolic link is written through, and a replaced file keeps its
// permissions. A device or a pipe, such as /dev/stdout, is written directly.

#ifndef MOE_IO_OUTPUT_FILE_H_
#define MOE_IO_OUTPUT_FILE_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace moe {

class OutputFile {
 public:
  static absl::StatusOr<OutputFile> Create(const std::filesystem::path& path);

  OutputFile(OutputFile&& other) noexcept;
  OutputFile& operator=(OutputFile&&) = delete;
  // Discards what was not committed.
  ~OutputFile();

  // Appends. There is no buffer, so write in large pieces.
  absl::Status Write(const void* data, int64_t bytes);

  // Flushes to the disk, then moves the file into place.
  absl::Status Commit();

  int64_t bytes() const { return bytes_; }

 private:
  explicit OutputFile(const std::filesystem::path& path);

  absl::Status OpenTemporary();
  absl::Status Failure() const;

  std::string name_;              // As the caller spelt it.
  std::filesystem::path target_;  // Empty for a device or a pipe.
  std::string temporary_;         // Empty while the file has no name.
  int descriptor_ = -1;
  int64_t bytes_ = 0;
};

// Writes a whole file in that way.
absl::Status WriteFile(const std::filesystem::path& path,
                       std::string_view content);

// A fresh name in the same folder, of the kind that is safe to delete.
std::string TemporaryBeside(const std::filesystem::path& target);

// Flushes a file that someone else wrote, or a folder.
absl::Status SyncToDisk(const std::filesystem::path& path);

// Whether such a file could be created, for asking before long work.
absl::Status CheckWritable(const std::filesystem::path& path);

}  // namespace moe

#endif  // MOE_IO_OUTPUT_FILE_H_
