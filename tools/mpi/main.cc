// moe_mpi: the `moe` command on MPI ranks.

#include <mpi.h>
#include <sched.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstdlib>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "moe/base/system.h"
#include "tools/cli/cli.h"
#include "tools/cli/command.h"
#include "tools/cli/job.h"

#include "tools/mpi/launcher.h"
#include "tools/mpi/options.h"
#include "transports/mpi.h"

namespace moe::cli {
namespace {

// Under another MPI's launcher every process would take itself for the only
// one.
absl::Status CheckLauncher(int ranks) {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    const char* started = std::getenv(name);
    if (ranks == 1 && started != nullptr && std::atoi(started) > 1 &&
        std::getenv("PMI_SIZE") == nullptr) {
      return Invalid(name, " is ", started,
                     ", but MPICH finds no other rank; start them with MPICH's "
                     "mpiexec, or with srun --mpi=pmi2");
    }
  }
  return absl::OkStatus();
}

// Ranks that may run on the same CPUs of one machine share them evenly.
absl::StatusOr<int> ShareOfCpus(Ranks& ranks) {
  std::string place(MPI_MAX_PROCESSOR_NAME, '\0');
  int length = 0;
  MPI_Get_processor_name(place.data(), &length);
  cpu_set_t cpus = {};
  sched_getaffinity(0, sizeof cpus, &cpus);
  place.append(reinterpret_cast<const char*>(&cpus), sizeof cpus);
  MOE_ASSIGN_OR_RETURN(const std::vector<std::string> places,
                       ranks.Collect({"the start"}, place));
  return std::max<int>(1, AvailableCpus() / std::ranges::count(places, place));
}

absl::Status Join(const MpiOptions& options, Job& job) {
  MOE_ASSIGN_OR_RETURN(
      std::unique_ptr<Transport> transport,
      NewMpiTransport(MPI_COMM_WORLD, std::chrono::duration<double>(
                                          options.time_limit_seconds)));
  job.ranks = std::make_shared<Ranks>(std::move(transport));
  job.combine = options.combine;
  job.place_by = options.place_by;
  MOE_RETURN_IF_ERROR(CheckLauncher(job.ranks->size()));
  MOE_ASSIGN_OR_RETURN(job.threads, ShareOfCpus(*job.ranks));
  if (!job.is_first_rank() && std::freopen("/dev/null", "w", stdout) == nullptr)
    return absl::ErrnoToStatus(errno, "/dev/null");
  return job.ranks->CheckSame(
      "their arguments",
      absl::StrCat("`", absl::StrJoin(options.command, " "), "`"));
}

int RunRank(const MpiOptions& options) {
  BindToLauncher();
  // Only this thread calls MPI. The transport refuses a lower level.
  int threading = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &threading);
  Job& job = Job::Current();
  const absl::Status joined = Join(options, job);
  if (job.ranks == nullptr) MPI_Abort(MPI_COMM_WORLD, Conclude(joined));
  const int code = joined.ok() ? Main(options.command) : Conclude(joined);
  if (!job.ranks->broken().ok()) MPI_Abort(MPI_COMM_WORLD, 1);
  job.ranks = nullptr;
  MPI_Finalize();
  TellLauncherOfEnd();
  return code;
}

}  // namespace
}  // namespace moe::cli

int main(int argc, char** argv) {
  using moe::cli::MpiOptions;
  const absl::StatusOr<MpiOptions> options =
      MpiOptions::Parse(std::vector<std::string>(argv + 1, argv + argc));
  if (!options.ok()) return moe::cli::Conclude(options.status());
  if (options->command.empty()) {
    absl::PrintF("%s", options->help);
    return 0;
  }
  if (options->local_ranks == 0) return moe::cli::RunRank(*options);
  const absl::StatusOr<int> code =
      moe::cli::RunLocalRanks(options->local_ranks, options->for_ranks);
  return code.ok() ? *code : moe::cli::Conclude(code.status());
}
