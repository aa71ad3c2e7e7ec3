#include "moe/io/input_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <system_error>

#include "moe/base/status.h"

namespace moe {

absl::StatusOr<std::shared_ptr<const InputFile>> InputFile::Open(
    const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) {
    const int error = errno;
    std::error_code ignored;
    if (error == ENOENT && std::filesystem::is_symlink(path, ignored)) {
      return absl::NotFoundError(absl::StrCat(
          path.string(),
          ": a link to a file that is not there; the download is "
          "unfinished, or the folder was copied without its blobs"));
    }
    return absl::ErrnoToStatus(error, path.string());
  }
  auto file = std::make_shared<InputFile>(path.string(), descriptor);
  struct stat info = {};
  if (fstat(descriptor, &info) != 0) {
    return absl::ErrnoToStatus(errno, path.string());
  }
  if (!S_ISREG(info.st_mode)) {
    return Invalid(path.string(), S_ISDIR(info.st_mode)
                                      ? ": a folder, not a file"
                                      : ": not a regular file");
  }
  file->bytes_ = info.st_size;
  return file;
}

InputFile::~InputFile() { close(descriptor_); }

absl::Status InputFile::Read(int64_t offset, int64_t bytes, void* to) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t got = pread(descriptor_, static_cast<char*>(to) + done,
                              bytes - done, offset + done);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) return absl::ErrnoToStatus(errno, path_);
    if (got == 0) {
      return absl::DataLossError(
          absl::StrCat(path_, ": ends before byte ", offset + bytes));
    }
    done += got;
  }
  return absl::OkStatus();
}

void InputFile::ReadAhead(int64_t offset, int64_t bytes) const {
  // Linux cuts a request short at the disk's window, which is at least this.
  constexpr int64_t kWindow = 128 << 10;
  for (int64_t done = 0; done < bytes; done += kWindow) {
    posix_fadvise(descriptor_, offset + done, std::min(kWindow, bytes - done),
                  POSIX_FADV_WILLNEED);
  }
}

absl::Status RefuseLfsPointer(const std::filesystem::path& path) {
  constexpr std::string_view kStart = "version https://git-lfs";
  MOE_ASSIGN_OR_RETURN(const auto file, InputFile::Open(path));
  std::string start(kStart.size(), ' ');
  if (!file->Read(0, std::ssize(start), start.data()).ok() || start != kStart) {
    return absl::OkStatus();
  }
  return Invalid(
      path.string(),
      ": a Git LFS pointer, not the file itself; run `git lfs pull`");
}

}  // namespace moe
