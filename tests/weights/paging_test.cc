// Paged experts give the bits of loaded ones, within their memory.

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "moe/io/layer_file.h"
#include "moe/weights/expert_cache.h"
#include "tests/kit/matchers.h"
#include "tests/kit/trial.h"

namespace moe::kit {
namespace {

constexpr int64_t kWidth = 192;
constexpr int64_t kExperts = 8;

struct Saved {
  explicit Saved(std::string_view format, std::string_view name = "paged")
      : path(absl::StrCat(::testing::TempDir(), name)),
        loaded(RandomLayer(Config(format)).value()) {
    EXPECT_OK(SaveLayer(loaded, path));
    stored = LayerFile::Open(path)->Layer(0).value();
  }

  static LayerConfig Config(std::string_view format) {
    return ConfigWith(
               R"({"d_model": 192, "router": {"top_k": 2}, "shared_experts":
                   {"count": 1}, "experts": {"count": 8, "hidden": 64}})",
               absl::StrCat(R"({"experts": {"bias": true, "weights": ")",
                            format, "\"}}"))
        .value();
  }

  int64_t ExpertBytes() const {
    return (stored.Find("experts.gate_up")->spec.bytes() +
            stored.Find("experts.down")->spec.bytes()) /
           kExperts;
  }
  MoELayer Page(int64_t experts) {
    cache = std::make_shared<ExpertCache>(experts * ExpertBytes());
    return stored.Page(stored.config, cache).value();
  }

  std::string path;
  MoELayer loaded;
  StoredLayer stored;
  std::shared_ptr<ExpertCache> cache;
};

void RunExperts(const MoELayer& layer, const std::vector<int32_t>& ids) {
  Context context(1);
  const std::vector<float> weights(ids.size(), 1);
  std::vector<float> x(ids.size() * kWidth);
  const Tensor rows(x.data(), std::ssize(ids), kWidth);
  ASSERT_OK(
      layer.RunExperts(context, rows, SlotRouting{1, ids, weights}, rows));
}

TEST(Paging, GivesTheSameBitsInEveryFormatWithAnyMemory) {
  for (const std::string& format : Format::Names()) {
    // Other tests register formats that cannot be used.
    if (!Format::Problem(format).empty() ||
        !Format::FromName(format)->can_encode())
      continue;
    Saved saved(format);
    for (const int64_t experts : {1, 3, 8}) {
      const MoELayer paged = saved.Page(experts);
      for (const int64_t tokens : {1, 50, 2}) {
        const Sample sample = Sample::Random(tokens, kWidth, tokens);
        EXPECT_OK(Compare(RunBothPasses(paged, sample, 3).value(),
                          RunBothPasses(saved.loaded, sample).value()))
            << format << ", " << experts << " experts, " << tokens << " tokens";
        EXPECT_LE(saved.cache->counts().bytes_resident, saved.cache->limit());
      }
    }
  }
}

TEST(Paging, RoundsToAnotherFormatAsLoadingDoes) {
  const Saved saved("bf16");
  LayerConfig config = saved.stored.config;
  ASSERT_OK(config.SetWeights("int4"));
  const auto cache = std::make_shared<ExpertCache>(saved.ExpertBytes());
  const Sample sample = Sample::Random(9, kWidth);
  EXPECT_OK(
      Compare(RunBothPasses(*saved.stored.Page(config, cache), sample).value(),
              RunBothPasses(*saved.stored.Load(config), sample).value()));
}

TEST(Paging, ReadsEachExpertOfABatchOnceAndKeepsTheBusiest) {
  Saved saved("int8");
  const MoELayer layer = saved.Page(3);
  EXPECT_EQ(saved.cache->counts().bytes_read, 0);
  std::vector<int32_t> ids = {0, 2, 3, 4, 4, 5, 6, 7};
  ids.resize(30, 1);
  RunExperts(layer, ids);
  EXPECT_EQ(saved.cache->counts().bytes_read, kExperts * saved.ExpertBytes());
  for (const int32_t passing : {0, 2, 3}) RunExperts(layer, {passing});
  const Parameter& down = **layer.parameters().Find("experts.down");
  EXPECT_TRUE(down.Resident(1));
  EXPECT_FALSE(down.Resident(7));
  const PagingCounts before = saved.cache->counts();
  RunExperts(layer, {1});
  EXPECT_EQ(saved.cache->counts().misses, before.misses);
  EXPECT_EQ(saved.cache->counts().hits, before.hits + 2);
}

TEST(Paging, LayersAndThreadsShareOneCache) {
  Saved first("int8", "first");
  const Saved second("int8", "second");
  const MoELayer layers[] = {
      first.Page(1),
      second.stored.Page(second.stored.config, first.cache).value()};
  const Sample sample = Sample::Random(12, kWidth);
  const Outcome expected = RunBothPasses(first.loaded, sample).value();
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&, i] {
      for (int round = 0; round < 5; ++round) {
        EXPECT_OK(
            Compare(RunBothPasses(layers[i % 2], sample).value(), expected));
        EXPECT_LE(first.cache->counts().bytes_resident, first.cache->limit());
      }
    });
  }
}

TEST(Paging, AFileThatShrinksIsAnErrorUntilItIsWholeAgain) {
  Saved saved("int4");
  const MoELayer layer = saved.Page(2);
  const std::string copy = saved.path + ".copy";
  std::filesystem::copy_file(saved.path, copy);
  std::filesystem::resize_file(saved.path, 100);
  const Sample sample = Sample::Random(20, kWidth);
  EXPECT_REFUSED(RunBothPasses(layer, sample, 2), "paged: ends before byte");
  EXPECT_REFUSED(SaveLayer(layer, saved.path + ".new"), "ends before byte");
  std::filesystem::copy_file(copy, saved.path,
                             std::filesystem::copy_options::overwrite_existing);
  EXPECT_OK(Compare(RunBothPasses(layer, sample).value(),
                    RunBothPasses(saved.loaded, sample).value()));
}

TEST(Paging, SavesOverItsOwnFileAndCanBeWritten) {
  Saved saved("int8");
  MoELayer layer = saved.Page(2);
  ASSERT_OK(SaveLayer(layer, saved.path));
  const Sample sample = Sample::Random(20, kWidth);
  EXPECT_OK(Compare(
      RunBothPasses(*LayerFile::Open(saved.path)->Layer(0)->Load(), sample)
          .value(),
      RunBothPasses(layer, sample).value()));
  const std::vector<float> values = NormalValues(kExperts * kWidth * 64, 5);
  ASSERT_OK(SetParameter(layer, "experts.down", values));
  ASSERT_OK(SetParameter(saved.loaded, "experts.down", values));
  EXPECT_OK(Compare(RunBothPasses(layer, sample).value(),
                    RunBothPasses(saved.loaded, sample).value()));
}

TEST(Paging, RefusesTooLittleMemoryAndOtherBackends) {
  const Saved saved("int8");
  LayerConfig config = saved.stored.config;
  EXPECT_REFUSED(saved.stored.Page(config, std::make_shared<ExpertCache>(
                                               saved.ExpertBytes() - 1)),
                 "must be at least");
  config.backend.type = "eigen";
  EXPECT_REFUSED(
      saved.stored.Page(config, std::make_shared<ExpertCache>(1 << 30)),
      "cannot be paged");
}

}  // namespace
}  // namespace moe::kit
