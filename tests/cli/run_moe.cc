#include "tests/cli/run_moe.h"

#include <sys/wait.h>

#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "tests/io/files.h"

namespace moe::cli {
namespace {

std::string Quoted(const std::string& word) {
  return absl::StrCat(" '", absl::StrReplaceAll(word, {{"'", R"('\'')"}}), "'");
}

}  // namespace

Outcome RunMoe(const std::vector<std::string>& arguments,
               const std::string& prelude) {
  const char* other = std::getenv("MOE_TEST_COMMAND");
  const std::filesystem::path folder = files::NewFolder();
  std::string line = absl::StrCat(
      "exec >", Quoted(folder / "out"), " 2>", Quoted(folder / "err"), "; ",
      prelude, "; exec",
      Quoted(
          std::filesystem::absolute(other == nullptr ? "tools/moe" : other)));
  for (const std::string& argument : arguments) line += Quoted(argument);
  const int status = std::system(line.c_str());
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status),
          files::Read(folder / "out"), files::Read(folder / "err")};
}

}  // namespace moe::cli
