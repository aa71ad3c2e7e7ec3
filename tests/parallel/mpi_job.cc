// For kMostRanks processes, of which the first few make up a smaller job.

#include <mpi.h>

#include <memory>
#include <thread>
#include <vector>

#include "gtest/gtest.h"
#include "tests/kit/matchers.h"
#include "tests/parallel/job.h"
#include "transports/mpi.h"

namespace moe {
namespace {

std::vector<std::shared_ptr<Ranks>> jobs;  // By size; null if not a member.
std::unique_ptr<Ranks> world;

void Join() {
  world = std::make_unique<Ranks>(NewMpiTransport(MPI_COMM_WORLD).value());
  jobs.resize(kMostRanks + 1);
  for (int count = world->rank() + 1; count <= kMostRanks; ++count) {
    int range[][3] = {{0, count - 1, 1}};
    MPI_Group all = MPI_GROUP_NULL;
    MPI_Group members = MPI_GROUP_NULL;
    MPI_Comm part = MPI_COMM_NULL;
    MPI_Comm_group(MPI_COMM_WORLD, &all);
    MPI_Group_range_incl(all, 1, range, &members);
    MPI_Comm_create_group(MPI_COMM_WORLD, members, count, &part);
    jobs[count] = std::make_shared<Ranks>(NewMpiTransport(part).value());
  }
}

TEST(Mpi, RefusesAThreadThatItsLevelDoesNotAllow) {
  int level = 0;
  MPI_Query_thread(&level);
  if (level != MPI_THREAD_FUNNELED) GTEST_SKIP() << "MPI has granted more";
  Ranks alone(NewMpiTransport(MPI_COMM_SELF).value());
  std::jthread([&] {
    EXPECT_REFUSED(NewMpiTransport(MPI_COMM_SELF), "MPI_THREAD_SERIALIZED");
    EXPECT_REFUSED(alone.Meet({"a meeting"}), "MPI_THREAD_SERIALIZED");
  }).join();
}

}  // namespace

void OnRanks(int count,
             absl::FunctionRef<void(const std::shared_ptr<Ranks>&)> body) {
  if (jobs[count] != nullptr) body(jobs[count]);
  EXPECT_OK(world->Meet({"the end of a job"}));
}

}  // namespace moe

int main(int argc, char** argv) {
  int granted = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &granted);
  testing::InitGoogleTest(&argc, argv);
  moe::Join();
  const int failed = RUN_ALL_TESTS();
  MPI_Finalize();
  return failed;
}
