#include "tools/mpi/launcher.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tools/cli/command.h"

namespace moe::cli {
namespace {

// MPICH's usual launcher listens on every interface. This one does not, but it
// exits with 0 when a rank is killed, so each rank reports its end on a pipe.
constexpr char kLauncher[] = MOE_MPI_PREFIX "/bin/mpiexec.gforker";
constexpr char kPipeVariable[] = "MOE_MPI_END_DESCRIPTOR";

[[noreturn]] void BecomeLauncher(int ranks,
                                 std::span<const std::string> arguments) {
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  setenv("UCX_TLS", "self,sm", 1);
  setenv("MPIR_CVAR_CH4_NETMOD", "ucx", 1);
  std::vector<std::string> words = {
      kLauncher, "-n", absl::StrCat(ranks),
      std::filesystem::read_symlink("/proc/self/exe")};
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> pointers;
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  execv(kLauncher, pointers.data());
  std::perror(absl::StrCat("moe: ", kLauncher).c_str());
  _exit(1);
}

// `signals` are blocked, and include SIGCHLD.
int WaitFor(pid_t child, const sigset_t& signals) {
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    int signal = 0;
    sigwait(&signals, &signal);
    if (signal != SIGCHLD) kill(child, signal == SIGHUP ? SIGTERM : signal);
  }
  while (wait(nullptr) > 0) continue;  // Ranks that it left behind.
  return WIFEXITED(status) ? WEXITSTATUS(status) : 1;
}

}  // namespace

absl::StatusOr<int> RunLocalRanks(int ranks,
                                  std::span<const std::string> arguments) {
  if (std::getenv("PMI_RANK") != nullptr)
    return UsageError("under mpiexec, leave out moe_mpi's own -n");
  int ends[2];
  if (pipe2(ends, O_NONBLOCK) != 0) return absl::ErrnoToStatus(errno, "pipe");
  setenv(kPipeVariable, absl::StrCat(ends[1]).c_str(), 1);

  sigset_t signals;
  sigset_t before;
  sigemptyset(&signals);
  sigaddset(&signals, SIGCHLD);
  for (const int stop : {SIGINT, SIGTERM, SIGHUP}) {
    // What nohup ignores stays ignored.
    struct sigaction action = {};
    sigaction(stop, nullptr, &action);
    if (action.sa_handler != SIG_IGN) sigaddset(&signals, stop);
  }
  std::signal(SIGCHLD, SIG_DFL);
  sigprocmask(SIG_BLOCK, &signals, &before);
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  const pid_t child = fork();
  if (child < 0) return absl::ErrnoToStatus(errno, "cannot start the ranks");
  if (child == 0) {
    sigprocmask(SIG_SETMASK, &before, nullptr);
    BecomeLauncher(ranks, arguments);
  }
  const int status = WaitFor(child, signals);
  std::string ended(ranks, ' ');
  if (status != 0 || read(ends[0], ended.data(), ranks) == ranks) return status;
  return absl::AbortedError("a rank was killed, which ended the job");
}

void BindToLauncher() {
  if (std::getenv(kPipeVariable) != nullptr) prctl(PR_SET_PDEATHSIG, SIGKILL);
}

void TellLauncherOfEnd() {
  if (const char* descriptor = std::getenv(kPipeVariable))
    std::ignore = write(std::atoi(descriptor), ".", 1);
}

}  // namespace moe::cli
