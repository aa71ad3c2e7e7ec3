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

#include "absl/strings/str_cat.h"
#include "moe/base/arena.h"
#include "moe/base/buffer.h"
#include "moe/base/context.h"
#include "moe/base/memory.h"
#include "moe/base/status.h"
#include "moe/base/system.h"
#include "moe/base/thread_pool.h"
#include "moe/layer/layer.h"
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
void Rendezvous(ThreadPool& pool, int tasks = 3) {
  std::atomic<int> arrived = 0;
  pool.Run(tasks, [&](int64_t, int) {
    ++arrived;
    while (arrived < tasks) std::this_thread::yield();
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

TEST(ThreadPool, WakesAThreadForEachTask) {
  ThreadPool pool(8);
  for (int round = 0; round < 42; ++round) {
    Rendezvous(pool, 2 + round % 7);
    usleep(round % 3 * 300);  // None, some or all go to sleep.
  }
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
  const int forks = ForkCount();
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    alarm(30);
    Rendezvous(*pool);
    const bool good = RunsEachTaskOnce(*pool, 100) && ForkCount() == forks + 1;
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

using Files = std::map<std::string, std::string>;

std::filesystem::path RootWith(Files files) {
  files.try_emplace(
      "proc/self/mountinfo",
      "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
      "30 22 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 none rw\n"
      "31 22 0:27 /docker/a /sys/fs/cgroup/cpu,cpuacct ro - cgroup none "
      "rw,cpu,cpuacct\n"
      "32 22 0:28 /docker/a /sys/fs/cgroup/memory ro - cgroup none rw,memory");
  auto root = std::filesystem::path(::testing::TempDir()) / "cgroups";
  std::filesystem::remove_all(root);
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text << "\n";
  }
  return root;
}

std::optional<int> QuotaWith(const Files& files) {
  return CpuQuota(RootWith(files));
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

TEST(CpuQuota, IsFoundWhereverItsHierarchyIsMounted) {
  Files files = {
      {"proc/self/cgroup", "4:cpuacct,cpu:/jobs/7"},
      {"proc/self/mountinfo",
       "31 22 0:27 /jobs /my\\040groups rw a:1 b:2 - cgroup x rw,cpu,cpuacct"},
      {"my groups/7/cpu.cfs_quota_us", "200000"},
      {"my groups/7/cpu.cfs_period_us", "100000"},
      {"my groups/cpu.cfs_quota_us", "500000"},
      {"my groups/cpu.cfs_period_us", "100000"}};
  EXPECT_EQ(QuotaWith(files), 2);
  files["proc/self/cgroup"] = "4:cpuacct,cpu:/jobs2/7";  // Not under the mount.
  EXPECT_EQ(QuotaWith(files), std::nullopt);
}

TEST(CpuQuota, IsAbsentWithoutALimit) {
  EXPECT_EQ(QuotaWith({}), std::nullopt);
  EXPECT_EQ(QuotaWith({{"proc/self/cgroup", "0::/"},
                       {"sys/fs/cgroup/cpu.max", "max 100000"}}),
            std::nullopt);
  EXPECT_EQ(
      QuotaWith({{"proc/self/cgroup", "4:cpu,cpuacct:/docker/a"},
                 {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1"},
                 {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000"}}),
      std::nullopt);
}

// To the nearest GB, and where.
std::string FreeWith(Files files) {
  files.try_emplace("proc/meminfo",
                    "MemTotal: 9000000 kB\nMemAvailable: 2930000 kB\n"
                    "SwapFree: 977000 kB");
  const FreeMemory free = FreeMemory::Physical(RootWith(files));
  return absl::StrCat((free.bytes + 500'000'000) / 1'000'000'000, " ",
                      free.where);
}

TEST(FreeMemory, IsTheLeastThatTheMachineAndItsGroupsLeave) {
  EXPECT_EQ(FreeWith({}), "4 on this machine");
  EXPECT_EQ(FreeWith({{"proc/self/cgroup", "0::/pod/task"},
                      {"sys/fs/cgroup/pod/task/memory.max", "max"},
                      {"sys/fs/cgroup/pod/memory.max", "6000000000"},
                      {"sys/fs/cgroup/pod/memory.current", "6000000000"},
                      {"sys/fs/cgroup/pod/memory.stat",
                       "file 9\ninactive_file 2000000000\n"
                       "active_file 1000000000"}}),
            "3 under the control group's limit");
  EXPECT_EQ(FreeWith({{"proc/self/cgroup", "0::/task"},
                      {"sys/fs/cgroup/task/memory.max", "max"},
                      {"sys/fs/cgroup/task/memory.high", "3000000000"},
                      {"sys/fs/cgroup/task/memory.current", "1000000000"}}),
            "2 under the control group's limit");
  Files old = {{"proc/self/cgroup", "4:memory:/docker/a"},
               {"sys/fs/cgroup/memory/memory.limit_in_bytes", "3000000000"},
               {"sys/fs/cgroup/memory/memory.usage_in_bytes", "2000000000"},
               {"sys/fs/cgroup/memory/memory.stat",
                "inactive_file 0\ntotal_inactive_file 1000000000"}};
  EXPECT_EQ(FreeWith(old), "2 under the control group's limit");
  old["sys/fs/cgroup/memory/memory.limit_in_bytes"] = "9223372036854771712";
  EXPECT_EQ(FreeWith(old), "4 on this machine");
}

TEST(Arena, DoesNotGrowForAJobThatDidNotFit) {
  Arena arena;
  arena.Allocate<char>(1 << 20);
  EXPECT_THROW(arena.Allocate<char>(int64_t{1} << 60), std::bad_alloc);
  arena.Reset();
  EXPECT_EQ(arena.peak_bytes(), 0);
}

// The system might grant it, and kill the process that filled it.
TEST(Buffer, RefusesMoreThanIsFree) {
  EXPECT_THROW(Buffer(2 * FreeMemory::Physical().bytes), std::bad_alloc);
}

TEST(Layer, StaysUsableAfterABatchThatDoesNotFit) {
  const MoELayer layer = MoELayer::FromJson(R"({"d_model": 1,
      "router": {"top_k": 1}, "experts": {"count": 1, "hidden": 262144}})")
                             .value();
  Context context(1);
  std::vector<float> values(1 << 22);  // Their activations would take 4 TB.
  const auto run = [&](int64_t tokens) {
    const Tensor x(values.data(), tokens, 1);
    return layer.Forward(context, {.x = x}, x);
  };
  EXPECT_REFUSED(run(std::ssize(values)),
                 "RESOURCE_EXHAUSTED: out of memory: the batch");
  EXPECT_OK(run(1));
}

}  // namespace
}  // namespace moe
