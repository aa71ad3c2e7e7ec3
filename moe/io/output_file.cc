#include "moe/io/output_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <random>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "moe/base/status.h"

namespace moe {
namespace {

namespace fs = std::filesystem;

constexpr mode_t kNewFileMode = 0666;  // Less the umask.

// Unlike std::filesystem::canonical, also follows a link to a missing file.
fs::path FollowLinks(fs::path path) {
  std::error_code error;
  for (fs::path next = fs::read_symlink(path, error); !error;
       next = fs::read_symlink(path, error)) {
    path = path.parent_path() / next;
  }
  return path;
}

fs::path FolderOf(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

}  // namespace

std::string TemporaryBeside(const fs::path& target) {
  std::random_device random;
  return FolderOf(target) / absl::StrCat(".moe-", absl::Hex(random()),
                                         absl::Hex(random()), ".partial");
}

absl::Status SyncToDisk(const fs::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  const int error = descriptor >= 0 && fsync(descriptor) == 0 ? 0 : errno;
  if (descriptor >= 0) close(descriptor);
  return absl::ErrnoToStatus(error, path.string());
}

OutputFile::OutputFile(const fs::path& path) : name_(path.string()) {}

OutputFile::OutputFile(OutputFile&& other) noexcept
    : name_(std::move(other.name_)),
      target_(std::move(other.target_)),
      temporary_(std::exchange(other.temporary_, {})),
      descriptor_(std::exchange(other.descriptor_, -1)),
      bytes_(other.bytes_) {}

OutputFile::~OutputFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

absl::StatusOr<OutputFile> OutputFile::Create(const fs::path& path) {
  OutputFile file(path);
  struct stat old = {};
  const bool exists = stat(path.c_str(), &old) == 0;
  if (!exists && (errno != ENOENT || !path.has_filename())) {
    return file.Failure();
  }
  if (exists && !S_ISREG(old.st_mode)) {
    file.descriptor_ = open(path.c_str(), O_WRONLY | O_CLOEXEC);
    if (file.descriptor_ < 0) return file.Failure();
    return file;
  }
  // Renaming would get round a file's write protection.
  if (exists && access(path.c_str(), W_OK) != 0) return file.Failure();
  file.target_ = FollowLinks(path);
  MOE_RETURN_IF_ERROR(file.OpenTemporary());
  if (exists) fchmod(file.descriptor_, old.st_mode & ACCESSPERMS);
  return file;
}

absl::Status OutputFile::OpenTemporary() {
#ifdef O_TMPFILE
  // A file with no name vanishes with a killed process. Commit() names it
  // through /proc. Network file systems have no such files.
  if (access("/proc/self/fd", X_OK) == 0) {
    descriptor_ = open(FolderOf(target_).c_str(),
                       O_TMPFILE | O_WRONLY | O_CLOEXEC, kNewFileMode);
    if (descriptor_ >= 0) return absl::OkStatus();
  }
#endif
  const std::string name = TemporaryBeside(target_);
  descriptor_ =
      open(name.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, kNewFileMode);
  if (descriptor_ < 0) return Failure();
  temporary_ = name;
  return absl::OkStatus();
}

absl::Status OutputFile::Write(const void* data, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t written =
        write(descriptor_, static_cast<const char*>(data) + done, bytes - done);
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) return Failure();
    done += written;
  }
  // Other ranks wait for Commit(), and would give up during one long flush.
  constexpr int64_t kMostUnflushed = int64_t{4} << 30;
  const bool flush =
      (bytes_ + bytes) / kMostUnflushed > bytes_ / kMostUnflushed;
  bytes_ += bytes;
  if (flush && !target_.empty() && fdatasync(descriptor_) != 0)
    return Failure();
  return absl::OkStatus();
}

absl::Status OutputFile::Commit() {
  if (target_.empty()) return absl::OkStatus();
  if (fsync(descriptor_) != 0) return Failure();
  if (temporary_.empty()) {
    const std::string name = TemporaryBeside(target_);
    const std::string self = absl::StrCat("/proc/self/fd/", descriptor_);
    if (linkat(AT_FDCWD, self.c_str(), AT_FDCWD, name.c_str(),
               AT_SYMLINK_FOLLOW) != 0) {
      return Failure();
    }
    temporary_ = name;
  }
  if (std::rename(temporary_.c_str(), target_.c_str()) != 0) return Failure();
  temporary_.clear();
  // Makes the rename survive a power cut. Some file systems cannot, which is no
  // reason to report a file that is in place as a failure.
  SyncToDisk(FolderOf(target_)).IgnoreError();
  return absl::OkStatus();
}

absl::Status OutputFile::Failure() const {
  const int error = errno;
  return absl::ErrnoToStatus(error, absl::StrCat("cannot write ", name_));
}

absl::Status WriteFile(const fs::path& path, std::string_view content) {
  MOE_ASSIGN_OR_RETURN(OutputFile file, OutputFile::Create(path));
  MOE_RETURN_IF_ERROR(file.Write(content.data(), std::ssize(content)));
  return file.Commit();
}

absl::Status CheckWritable(const fs::path& path) {
  std::error_code ignored;
  // Opening and closing a pipe would end its reader's input.
  if (fs::is_fifo(path, ignored)) return absl::OkStatus();
  return OutputFile::Create(path).status();
}

}  // namespace moe
