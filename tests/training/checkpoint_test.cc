// Checkpoints. Two trainers are alike if they save the same bytes.

#include "moe/training/checkpoint.h"

#include <sys/resource.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <filesystem>
#include <string>
#include <vector>

#include "moe/io/output_file.h"
#include "tests/training/fixtures.h"

namespace moe {
namespace {

// Not the defaults, and not short in decimal.
constexpr TrainerOptions kOptions = {
    {0.1 / 3, 0.8, 0.95, 1e-7, 0.1 / 7}, 0.5, {0.01, 0.02, 0.003}};

std::string Saved(const Trainer& trainer) {
  Context context(1);
  const std::string path = TempPath("compared.safetensors");
  EXPECT_OK(SaveCheckpoint(context, trainer, path));
  return Contents(path);
}

TEST(Checkpoint, ResumingGivesTheSameBitsAsNeverStopping) {
  Context context(2);
  const std::string path = TempPath("resumed.safetensors");
  for (const std::string& router : Registry<Router>::Global().Names()) {
    for (const std::string weights : {"f32", "bf16"}) {
      for (const int64_t stop : {0, 3}) {
        SCOPED_TRACE(absl::StrCat(router, ", ", weights, ", step ", stop));
        Trainer whole = NewTrainer(TinyConfig(router, weights), kOptions,
                                   {"shared_experts.down"});
        TrainUntil(context, whole, stop);
        // Leaves counts in the window.
        Example extra(5, 99);
        ASSERT_OK(whole.Forward(context, extra.batch(), extra.View(extra.y)));
        ASSERT_OK(SaveCheckpoint(context, whole, path));
        Trainer resumed = LoadCheckpoint(context, path).value();
        TrainUntil(context, whole, 6);
        TrainUntil(context, resumed, 6);
        EXPECT_EQ(ValuesOf(whole, "experts.down"),
                  ValuesOf(resumed, "experts.down"));
        EXPECT_EQ(whole.load().lifetime(), resumed.load().lifetime());
        EXPECT_TRUE(Saved(whole) == Saved(resumed));
      }
    }
  }
}

TEST(Checkpoint, HasTheSameBitsForAnyThreadCount) {
  for (const std::string weights : {"f32", "bf16"}) {
    LayerConfig config = TinyConfig("sigmoid_aux_free", weights);
    config.experts.count = 64;
    std::vector<std::string> files;
    for (const int threads : {1, 2, 7}) {
      Context context(threads);
      Trainer trainer = NewTrainer(config, kOptions);
      TrainUntil(context, trainer, 3);
      files.push_back(Saved(trainer));
      EXPECT_TRUE(files.back() == files.front()) << threads << " threads";
    }
  }
}

TEST(Checkpoint, OpensAsAPlainLayer) {
  Context context(1);
  Trainer trainer = NewTrainer();
  TrainUntil(context, trainer, 2);
  const std::string path = TempPath("layer.safetensors");
  ASSERT_OK(SaveCheckpoint(context, trainer, path));
  const MoELayer layer = LayerFile::Open(path)->Layer(0)->Load().value();
  Example a(9, 1);
  Example b(9, 1);
  ASSERT_OK(trainer.layer().Forward(context, a.batch(), a.View(a.y)));
  ASSERT_OK(layer.Forward(context, b.batch(), b.View(b.y)));
  EXPECT_EQ(a.y, b.y);

  ASSERT_OK(SaveLayer(layer, path + ".plain"));
  EXPECT_REFUSED(LoadCheckpoint(context, path + ".plain"),
                 "no state of training");
}

TEST(Checkpoint, KeepsWeightsThatWereWrittenAfterTheLastStep) {
  Context context(1);
  Trainer trainer = NewTrainer(TinyConfig("softmax_top_k", "bf16"));
  TrainUntil(context, trainer, 1);
  Parameter* down = trainer.layer().parameters().Find("experts.down").value();
  ASSERT_OK(down->Initialize(context, RandomKey(5)));
  const std::string path = TempPath("written.safetensors");
  ASSERT_OK(SaveCheckpoint(context, trainer, path));
  Trainer resumed = LoadCheckpoint(context, path).value();
  TrainUntil(context, trainer, 2);
  TrainUntil(context, resumed, 2);
  EXPECT_TRUE(Saved(trainer) == Saved(resumed));
}

// A folder with a good checkpoint, and a trainer that has gone on since.
class ReplacingACheckpoint : public testing::Test {
 protected:
  void SetUp() override {
    std::filesystem::create_directories(folder_);
    TrainUntil(context_, trainer_, 1);
    ASSERT_OK(SaveCheckpoint(context_, trainer_, path_));
    good_ = Contents(path_);
    TrainUntil(context_, trainer_, 2);
  }

  // The kernel answers the write that passes half the file with SIGXFSZ.
  absl::Status SaveWithRoomForHalf(void (*on_no_room)(int)) {
    std::signal(SIGXFSZ, on_no_room);
    const rlimit limit = {good_.size() / 2, good_.size() / 2};
    setrlimit(RLIMIT_FSIZE, &limit);
    return SaveCheckpoint(context_, trainer_, path_);
  }

  void ExpectTheGoodOne() {
    EXPECT_TRUE(Contents(path_) == good_);
    EXPECT_EQ(LoadCheckpoint(context_, path_).value().progress().steps, 1);
  }

  Context context_{1};
  Trainer trainer_ = NewTrainer();
  std::string folder_ =
      TempPath(testing::UnitTest::GetInstance()->current_test_info()->name());
  std::string path_ = folder_ + "/run.safetensors";
  std::string good_;
};

TEST_F(ReplacingACheckpoint, SurvivesAKillHalfWay) {
  EXPECT_EXIT(SaveWithRoomForHalf([](int) { raise(SIGKILL); }).IgnoreError(),
              testing::KilledBySignal(SIGKILL), "");
  ExpectTheGoodOne();
}

TEST_F(ReplacingACheckpoint, SurvivesRunningOutOfRoom) {
  EXPECT_EXIT(_exit(SaveWithRoomForHalf(SIG_IGN).ok() ? 0 : 1),
              testing::ExitedWithCode(1), "");
  ExpectTheGoodOne();
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder_), {}), 1);
}

TEST_F(ReplacingACheckpoint, RefusesARunThatHasDiverged) {
  Parameter& down = **trainer_.layer().parameters().Find("experts.down");
  ASSERT_OK(down.Assign(context_, std::vector<float>(down.spec().size(), NAN)));
  EXPECT_REFUSED(SaveCheckpoint(context_, trainer_, path_),
                 "not saved, since experts.down is not finite");
  ExpectTheGoodOne();
}

TEST_F(ReplacingACheckpoint, DamageIsNamedOnLoading) {
  const StoredTensor counts =
      SafetensorsReader::Open(path_)->Get("training.0.lifetime.counts").value();
  std::string damaged = good_;
  damaged.replace(counts.offset, 8, 8, '\xFF');
  ASSERT_OK(WriteFile(path_, damaged));
  EXPECT_REFUSED(LoadCheckpoint(context_, path_),
                 "\"training.0.lifetime.counts\" holds -1");
  ASSERT_OK(WriteFile(path_, good_.substr(0, good_.size() / 2)));
  EXPECT_REFUSED(LoadCheckpoint(context_, path_), path_);
}

}  // namespace
}  // namespace moe
