// moe wrap: runs a program of llama.cpp's with the plugin loaded into it.

#include <dlfcn.h>
#include <elf.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <limits>
#include <memory>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "tools/cli/command.h"
#include "tools/cli/text.h"

namespace moe::cli {
namespace {

namespace fs = std::filesystem;

constexpr char kPlugin[] = "libggml-moekit.so";

struct WrapFlags {
  void AddTo(Parser& parser) { parser.StopAtOperand(); }
};

// Beside this code, as in the wheel, or where Bazel builds it.
absl::StatusOr<fs::path> FindPlugin() {
  Dl_info place = {};
  dladdr(kPlugin, &place);
  std::error_code ignored;
  const bool in_library = absl::EndsWith(place.dli_fname, ".so");
  const fs::path folder =
      fs::canonical(in_library ? place.dli_fname : "/proc/self/exe", ignored)
          .parent_path();
  for (const char* within : {".", "../integrations/llama_cpp"}) {
    const fs::path path = fs::canonical(folder / within / kPlugin, ignored);
    if (path.empty()) continue;
    if (path.string().find_first_of(": ") == std::string::npos) return path;
    return Invalid("LD_PRELOAD cannot name \"", path.string(),
                   "\", which has a space or a colon; copy it elsewhere, and "
                   "set LD_PRELOAD yourself");
  }
  return absl::NotFoundError(absl::StrCat(
      kPlugin, " is not in ", folder.string(),
      "; build //integrations/llama_cpp:", kPlugin, " and copy it there"));
}

absl::StatusOr<fs::path> FindProgram(const std::string& name) {
  const char* folders = std::getenv("PATH");
  if (absl::StrContains(name, '/') || folders == nullptr) folders = ".";
  for (const std::string_view folder : absl::StrSplit(folders, ':')) {
    const fs::path path = fs::path(folder.empty() ? "." : folder) / name;
    std::error_code ignored;
    if (fs::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0)
      return path;
  }
  return absl::NotFoundError(
      absl::StrCat("there is no program \"", name, "\""));
}

bool IsCompiled(const fs::path& program) {
  std::string start(SELFMAG, ' ');
  std::ifstream(program).read(start.data(), SELFMAG);
  return start == ELFMAG;
}

std::string OutputOfLdd(const fs::path& program) {
  const std::string command = absl::StrCat(
      "LC_ALL=C ldd '", absl::StrReplaceAll(program.string(), {{"'", "'\\''"}}),
      "' 2>&1");
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> pipe(
      popen(command.c_str(), "r"), pclose);
  std::string text;
  for (int next = 0; pipe != nullptr && (next = std::fgetc(pipe.get())) != EOF;)
    text += static_cast<char>(next);
  return text;
}

// A script may start anything, so nothing can be said of it.
absl::Status CheckCanLoad(const fs::path& program) {
  if (!IsCompiled(program)) return absl::OkStatus();
  const std::string libraries = OutputOfLdd(program);
  if (absl::StrContains(libraries, "not a dynamic") ||
      absl::StrContains(libraries, "statically linked")) {
    return Invalid(program.string(),
                   " is linked statically, so it cannot load the plugin; build "
                   "llama.cpp with -DBUILD_SHARED_LIBS=ON");
  }
  if (!absl::StrContains(libraries, "libggml-base")) {
    absl::FPrintF(stderr,
                  "moe: %s is not linked to llama.cpp's shared libraries, so "
                  "the plugin does nothing unless it loads them later\n",
                  Printable(program.string()));
  }
  return absl::OkStatus();
}

absl::Status Wrap(const WrapFlags& /*flags*/, Operands operands) {
  if (operands.empty())
    return UsageError("name a program, as in: moe wrap llama-server -m MODEL");
  MOE_ASSIGN_OR_RETURN(const fs::path program, FindProgram(operands.front()));
  MOE_ASSIGN_OR_RETURN(std::string preload, FindPlugin());
  MOE_RETURN_IF_ERROR(CheckCanLoad(program));
  if (const char* others = std::getenv("LD_PRELOAD"))
    absl::StrAppend(&preload, ":", others);
  setenv("LD_PRELOAD", preload.c_str(), 1);
  std::vector<char*> arguments;
  for (const std::string& operand : operands)
    arguments.push_back(const_cast<char*>(operand.c_str()));
  arguments.push_back(nullptr);
  // Signals that this command ignores would stay ignored.
  std::signal(SIGPIPE, SIG_DFL);
  std::signal(SIGXFSZ, SIG_DFL);
  execvp(program.c_str(), arguments.data());
  return absl::ErrnoToStatus(errno, program.string());
}

MOE_REGISTER_COMMAND({
    .name = "wrap",
    .summary = "runs a program of llama.cpp's on moekit's kernels",
    .details = "All that follows PROGRAM is passed on to it, as in\n"
               "  moe wrap llama-server -m Qwen3-30B-A3B-Q4_K_M.gguf",
    .operands = "PROGRAM [ARGUMENTS...]",
    .most_operands = std::numeric_limits<size_t>::max(),
    .bind = Bind<WrapFlags, Wrap>,
});

}  // namespace
}  // namespace moe::cli
