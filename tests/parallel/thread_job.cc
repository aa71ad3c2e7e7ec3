#include <chrono>
#include <cstdlib>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "tests/parallel/fixtures.h"
#include "transports/threads.h"

namespace moe {

void OnRanks(int count,
             absl::FunctionRef<void(const std::shared_ptr<Ranks>&)> body) {
  ThreadTransportOptions options;
  if (std::getenv("MOE_TEST_ROWS_STAY_ON_DEVICE") != nullptr) {
    options.device = MoELayer::Create(Config())->parameters()[0].device();
    ASSERT_NE(options.device, nullptr);
  }
  std::vector<std::jthread> threads;
  for (std::unique_ptr<Transport>& transport :
       ThreadTransports(count, options)) {
    threads.emplace_back([&body, transport = std::move(transport)]() mutable {
      body(std::make_shared<Ranks>(std::move(transport)));
    });
  }
}

namespace {

TEST(ThreadTransport, MissesARankThatIsGone) {
  OnRanks(3, [](const std::shared_ptr<Ranks>& ranks) {
    if (ranks->rank() == 1) return;
    EXPECT_REFUSED(ranks->Meet({"lunch"}), "lunch: rank 1 is gone");
    EXPECT_REFUSED(ranks->Finish(absl::OkStatus()), "rank 1 is gone");
  });
}

TEST(ThreadTransport, GivesUpOnARankThatNeverComes) {
  auto transports =
      ThreadTransports(2, {.time_limit = std::chrono::milliseconds(10)});
  Ranks ranks(std::move(transports[0]));
  EXPECT_TRUE(absl::IsDeadlineExceeded(ranks.Meet({"lunch"})));
  EXPECT_TRUE(absl::IsDeadlineExceeded(ranks.broken()));
}

}  // namespace
}  // namespace moe
