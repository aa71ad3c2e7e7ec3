// Storage::Map, on POSIX.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "moe/base/status.h"
#include "moe/weights/storage.h"

namespace moe {
namespace {

class MappedFile final : public Pager {
 public:
  MappedFile(const std::filesystem::path& path,
             std::span<const int64_t> offsets, int64_t group_bytes)
      : path_(path.string()),
        offsets_(offsets.begin(), offsets.end()),
        group_bytes_(group_bytes) {}
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile() override {
    if (start_ != MAP_FAILED) munmap(start_, bytes_);
    if (descriptor_ >= 0) close(descriptor_);
  }

  absl::StatusOr<std::vector<const void*>> Open() {
    descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
    if (descriptor_ < 0) return absl::ErrnoToStatus(errno, path_);
    MOE_ASSIGN_OR_RETURN(bytes_, Size());
    for (const int64_t offset : offsets_) {
      if (offset < 0 || group_bytes_ < 0 || offset > bytes_ - group_bytes_) {
        return Invalid(path_, ": has ", bytes_, " bytes, and so not ",
                       group_bytes_, " from offset ", offset);
      }
    }
    start_ = mmap(nullptr, bytes_, PROT_READ, MAP_PRIVATE, descriptor_, 0);
    if (start_ == MAP_FAILED) return absl::ErrnoToStatus(errno, path_);
    std::vector<const void*> groups;
    groups.reserve(offsets_.size());
    for (const int64_t offset : offsets_) groups.push_back(At(offset));
    return groups;
  }

  absl::Status Prepare(std::span<const int64_t> rows) const override {
    // Reading past the end of a file would end the process.
    MOE_ASSIGN_OR_RETURN(const int64_t bytes, Size());
    if (bytes < bytes_) {
      return absl::DataLossError(absl::StrCat(path_, ": has shrunk from ",
                                              bytes_, " to ", bytes, " bytes"));
    }
    const int64_t page = sysconf(_SC_PAGESIZE);
    for (size_t group = 0; group + 1 < rows.size(); ++group) {
      if (rows[group] == rows[group + 1]) continue;
      const int64_t before = offsets_[group] % page;
      madvise(At(offsets_[group] - before), before + group_bytes_,
              MADV_WILLNEED);
    }
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<int64_t> Size() const {
    struct stat file = {};
    if (fstat(descriptor_, &file) != 0)
      return absl::ErrnoToStatus(errno, path_);
    return file.st_size;
  }
  std::byte* At(int64_t offset) const {
    return static_cast<std::byte*>(start_) + offset;
  }

  std::string path_;
  std::vector<int64_t> offsets_;
  int64_t group_bytes_;
  int descriptor_ = -1;
  int64_t bytes_ = 0;
  void* start_ = MAP_FAILED;
};

}  // namespace

absl::StatusOr<Storage> Storage::Map(const std::filesystem::path& path,
                                     std::span<const int64_t> offsets,
                                     int64_t group_bytes) {
  auto file = std::make_shared<MappedFile>(path, offsets, group_bytes);
  MOE_ASSIGN_OR_RETURN(std::vector<const void*> groups, file->Open());
  return Borrow(std::move(groups), std::move(file));
}

}  // namespace moe
