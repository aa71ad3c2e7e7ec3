// Starts ranks on this machine. They talk through shared memory and pipes, and
// open no network port.

#ifndef TOOLS_MPI_LAUNCHER_H_
#define TOOLS_MPI_LAUNCHER_H_

#include <span>
#include <string>

#include "absl/status/statusor.h"

namespace moe::cli {

// Runs this program with `arguments` on each rank, and passes on the signals
// that ask for a stop. Returns the job's exit status, or an error if a rank was
// killed. For a process with one thread.
absl::StatusOr<int> RunLocalRanks(int ranks,
                                  std::span<const std::string> arguments);

// For a rank, at its start and at its end. They do nothing under another
// launcher. A rank that is bound cannot outlive the job, even if it is stuck.
void BindToLauncher();
void TellLauncherOfEnd();

}  // namespace moe::cli

#endif  // TOOLS_MPI_LAUNCHER_H_
