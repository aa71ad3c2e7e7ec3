// The model of many cores behind //tools/bench/replay.

#include <cstdint>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tools/bench/replay/trace.h"

namespace moe::bench {
namespace {

TEST(Replay, HandsOutTasksInOrderAndCountsSerialWork) {
  const Stage stage = {.serial = 10, .tasks = {1, 1, 1, 5}};
  EXPECT_EQ(Replay(stage, 1), 18);
  EXPECT_EQ(Replay(stage, 2, {0, 0}), 16);
  EXPECT_EQ(Replay(stage, 64, {0, 0}), 15);
  EXPECT_EQ(Replay(stage, 64, {.fork_and_join = 100, .claim = 2}), 123);
}

TEST(Replay, RecordsEveryTaskOfEveryStage) {
  TracingExecutor executor(64);
  std::vector<int64_t> ran;
  const Trace trace = executor.Record([&] {
    for (const int count : {2, 3})
      executor.Run(count, [&](int64_t task, int) { ran.push_back(task); });
  });
  EXPECT_THAT(ran, ::testing::ElementsAre(0, 1, 0, 1, 2));
  ASSERT_EQ(trace.size(), 3);
  EXPECT_EQ(trace[1].tasks.size(), 3);
}

}  // namespace
}  // namespace moe::bench
