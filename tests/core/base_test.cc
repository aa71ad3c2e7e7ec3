// Threads, scratch memory and the CPU count.

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <new>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "moe/base/arena.h"
#include "moe/base/context.h"
#include "moe/base/cpu_count.h"
#include "moe/base/status.h"
#include "moe/base/thread_pool.h"
#include "tests/kit/matchers.h"

namespace moe {
namespace {

// Also that no two tasks hold the same worker index at once.
bool RunsEachTaskOnce(ThreadPool& pool, int64_t count) {
  std::vector<std::atomic<int>> runs(count);
  std::vector<std::atomic<bool>> busy(pool.workers());
  std::atomic<bool> clashed = false;
  pool.Run(count, [&](int64_t task, int worker) {
    if (busy.at(worker).exchange(true)) clashed = true;
    ++runs.at(task);
    busy[worker] = false;
  });
  return !clashed && std::ranges::all_of(runs, [](int n) { return n == 1; });
}

// Each task waits for all the others, so this ends only if they run at once.
void Rendezvous(ThreadPool& pool) {
  std::atomic<int> arrived = 0;
  pool.Run(pool.workers(), [&](int64_t, int) {
    ++arrived;
    while (arrived < pool.workers()) std::this_thread::yield();
  });
}

TEST(ThreadPool, RunsEachTaskOnceEvenWithFarMoreThreadsThanCpus) {
  for (const int threads : {1, 2, 7, 64}) {
    ThreadPool pool(threads);
    for (int round = 0; round < 200; ++round) {
      ASSERT_TRUE(RunsEachTaskOnce(pool, round * 7 % 101)) << threads;
    }
  }
}

TEST(ThreadPool, WakesThreadsThatHaveGoneToSleep) {
  ThreadPool pool(3);
  Rendezvous(pool);
  usleep(20'000);
  Rendezvous(pool);
  EXPECT_TRUE(RunsEachTaskOnce(pool, 50));
}

TEST(ThreadPool, ConcurrentCallersTakeTurns) {
  ThreadPool pool(3);
  std::atomic<int> good_runs = 0;
  {
    std::vector<std::jthread> callers(4);
    for (std::jthread& caller : callers) {
      caller = std::jthread([&] {
        for (int i = 0; i < 100; ++i) good_runs += RunsEachTaskOnce(pool, 33);
      });
    }
  }
  EXPECT_EQ(good_runs, 400);
}

TEST(ThreadPool, WorksOnBothSidesOfAFork) {
  std::optional<ThreadPool> pool(std::in_place, 3);
  Rendezvous(*pool);
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    alarm(30);
    Rendezvous(*pool);
    const bool good = RunsEachTaskOnce(*pool, 100);
    pool.reset();
    _exit(good ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(RunsEachTaskOnce(*pool, 100));
}

TEST(Context, RangesCoverEverythingOnce) {
  const Context context(3);
  for (const int64_t count : {0, 1, 2, 25, 1000}) {
    for (const int64_t cost : {1, 100, 1 << 20}) {
      std::vector<int> visits(count);
      context.ForRanges(count, cost, [&](int64_t begin, int64_t end, int) {
        for (int64_t i = begin; i < end; ++i) ++visits[i];
      });
      EXPECT_EQ(visits, std::vector<int>(count, 1)) << "cost " << cost;
    }
  }
}

TEST(Context, ReportsTheFirstTaskThatFailed) {
  const Context context(4);
  EXPECT_EQ(context.TryTasks(100,
                             [](int64_t task, int) {
                               return task % 10 == 7 ? Invalid("task ", task)
                                                     : absl::OkStatus();
                             }),
            Invalid("task 7"));
  const auto exhausted = [](int64_t, int) -> absl::Status {
    throw std::bad_alloc();
  };
  EXPECT_REFUSED(context.TryTasks(5, exhausted), "out of memory");
}

TEST(Arena, KeepsEarlierMemoryWhileItGrowsAndThenReusesIt) {
  Arena arena;
  std::vector<const int*> addresses;
  for (int round = 0; round < 3; ++round) {
    const Arena::Scope scope(arena);
    const std::span<int> first = arena.Allocate<int>(3);
    std::ranges::fill(first, 5);
    const std::span<int> second = arena.Allocate<int>(1 << 20);
    std::ranges::fill(second, 6);
    EXPECT_EQ(first[2], 5);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(second.data()) % kCacheLine, 0);
    addresses.push_back(second.data());
  }
  EXPECT_EQ(addresses[1], addresses[2]);
  EXPECT_EQ(arena.peak_bytes(), kCacheLine + (4 << 20));
}

std::optional<int> QuotaWith(const std::map<std::string, std::string>& files) {
  const auto root = std::filesystem::path(::testing::TempDir()) / "cgroups";
  std::filesystem::remove_all(root);
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text << "\n";
  }
  return CpuQuota(root);
}

TEST(CpuQuota, TakesTheTightestAncestorRoundedUp) {
  EXPECT_EQ(QuotaWith({{"proc/self/cgroup", "0::/pod/task"},
                       {"sys/fs/cgroup/cpu.max", "800000 100000"},
                       {"sys/fs/cgroup/pod/cpu.max", "250000 100000"},
                       {"sys/fs/cgroup/pod/task/cpu.max", "max 100000"}}),
            3);
}

TEST(CpuQuota, ReadsVersionOneWhereAContainerSeesItsGroupAsTheRoot) {
  EXPECT_EQ(
      QuotaWith({{"proc/self/cgroup", "5:memory:/a\n4:cpu,cpuacct:/docker/a"},
                 {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000"},
                 {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000"}}),
      1);
}

TEST(CpuQuota, IsAbsentWithoutALimit) {
  EXPECT_EQ(QuotaWith({}), std::nullopt);
  EXPECT_EQ(QuotaWith({{"proc/self/cgroup", "0::/"},
                       {"sys/fs/cgroup/cpu.max", "max 100000"}}),
            std::nullopt);
  EXPECT_EQ(QuotaWith({{"proc/self/cgroup", "4:cpu:/"},
                       {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1"},
                       {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000"}}),
            std::nullopt);
}

}  // namespace
}  // namespace moe
