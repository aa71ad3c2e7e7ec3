// A run's hold on the name of its checkpoint, so that two runs never save over
// each other. It needs no file of its own, and ends with the process.

#ifndef TOOLS_CLI_FILE_CLAIM_H_
#define TOOLS_CLI_FILE_CLAIM_H_

#include <filesystem>
#include <memory>
#include <string>

namespace moe::cli {

class FileClaim {
 public:
  // Null if another process of this machine holds it. The file need not exist.
  static std::unique_ptr<FileClaim> Take(const std::string& path);
  // The first of `path`, "<stem>-2<extension>" and so on that is not in use.
  static std::unique_ptr<FileClaim> TakeUnused(
      const std::filesystem::path& path);

  explicit FileClaim(std::string path);
  FileClaim(const FileClaim&) = delete;
  FileClaim& operator=(const FileClaim&) = delete;
  ~FileClaim();

  // Whether something else has put a file there since Take() or Wrote():
  // another program, or a run on another machine.
  bool Overwritten() const;
  void Wrote();

  const std::string& path() const { return path_; }

 private:
  std::string path_;
  std::string version_;
  int folder_ = -1;
};

}  // namespace moe::cli

#endif  // TOOLS_CLI_FILE_CLAIM_H_
