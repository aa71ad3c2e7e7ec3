#include "tools/cli/file_claim.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <memory>
#include <string>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "moe/base/random.h"

namespace moe::cli {
namespace {

namespace fs = std::filesystem;

// Changes whenever the file does. Empty if there is no regular file.
std::string VersionOf(const std::string& path) {
  struct stat file = {};
  if (stat(path.c_str(), &file) != 0 || !S_ISREG(file.st_mode)) return "";
  return absl::StrCat(file.st_ino, " ", file.st_size, " ", file.st_mtim.tv_sec,
                      " ", file.st_mtim.tv_nsec);
}

}  // namespace

FileClaim::FileClaim(std::string path)
    : path_(std::move(path)), version_(VersionOf(path_)) {}

FileClaim::~FileClaim() {
  if (folder_ >= 0) close(folder_);
}

// Saving replaces the file, so the lock is on a byte of its folder, which the
// name picks. A folder takes only shared locks, but shows those of others.
std::unique_ptr<FileClaim> FileClaim::Take(const std::string& path) {
  auto claim = std::make_unique<FileClaim>(path);
  std::error_code ignored;
  const fs::path real =
      fs::weakly_canonical(fs::absolute(path, ignored), ignored);
  if (fs::is_other(real, ignored)) return claim;  // Such as /dev/null.
  claim->folder_ = open(real.parent_path().c_str(), O_RDONLY | O_CLOEXEC);
  struct flock byte = {};
  byte.l_start = static_cast<off_t>(
      RandomKey().Split(real.filename().string()).Bits(0) >> 2);
  byte.l_len = 1;
  byte.l_type = F_RDLCK;
  fcntl(claim->folder_, F_OFD_SETLK, &byte);
  byte.l_type = F_WRLCK;
  const bool held =
      fcntl(claim->folder_, F_OFD_GETLK, &byte) == 0 && byte.l_type != F_UNLCK;
  return held ? nullptr : std::move(claim);
}

std::unique_ptr<FileClaim> FileClaim::TakeUnused(const fs::path& path) {
  fs::path name = path;
  for (int copy = 2;; ++copy) {
    std::unique_ptr<FileClaim> claim = Take(name);
    std::error_code ignored;
    if (claim != nullptr && !fs::exists(fs::symlink_status(name, ignored)))
      return claim;
    name.replace_filename(absl::StrCat(path.stem().string(), "-", copy,
                                       path.extension().string()));
  }
}

bool FileClaim::Overwritten() const {
  const std::string now = VersionOf(path_);
  return !now.empty() && now != version_;
}

void FileClaim::Wrote() { version_ = VersionOf(path_); }

}  // namespace moe::cli
