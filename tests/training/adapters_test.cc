// Low-rank adapters over frozen experts. The strategy matrix checks their
// values and gradients.

#include <string>
#include <vector>

#include "moe/io/layer_file.h"
#include "moe/training/checkpoint.h"
#include "tests/training/fixtures.h"

namespace moe {
namespace {

LayerConfig Adapted(const std::string& weights) {
  LayerConfig config = TinyConfig("softmax_top_k", weights);
  config.experts.options["lora_rank"] = 3;
  return config;
}

TEST(Adapters, TrainOverAFrozenBaseAndResumeWithTheSameBits) {
  Context context(2);
  const std::string path = TempPath("adapted.safetensors");
  for (const std::string weights : {"f32", "int4"}) {
    Trainer whole = NewTrainer(Adapted(weights));
    const std::vector<float> base = ValuesOf(whole, "experts.down");
    const std::vector<float> start = ValuesOf(whole, "experts.down_lora_a");
    TrainUntil(context, whole, 3);
    ASSERT_OK(SaveCheckpoint(context, whole, path));
    Trainer resumed = LoadCheckpoint(context, path).value();
    TrainUntil(context, whole, 6);
    TrainUntil(context, resumed, 6);
    EXPECT_EQ(ValuesOf(resumed, "experts.down"), base);
    EXPECT_NE(ValuesOf(resumed, "experts.down_lora_a"), start);
    for (const char* name : {"experts.down_lora_a", "experts.gate_up_lora_b",
                             "shared_experts.down_lora_b"}) {
      EXPECT_EQ(ValuesOf(resumed, name), ValuesOf(whole, name)) << name;
    }
  }
}

TEST(Adapters, AddedToAStoredLayerChangeNothingAtFirst) {
  const MoELayer plain =
      kit::RandomLayer(TinyConfig("softmax_top_k", "int8")).value();
  const MoELayer adapted = StoredLayer::Of(plain).Load(Adapted("int8")).value();
  const kit::Sample sample = kit::Sample::Random(9, kWidth);
  EXPECT_OK(kit::Compare(kit::RunBothPasses(adapted, sample).value(),
                         kit::RunBothPasses(plain, sample).value(), 0,
                         kit::Upto::kInputGradient));
  EXPECT_REFUSED(StoredLayer::Of(adapted).Load(plain.config()),
                 "lora_a, which the config does not use");
}

TEST(Adapters, OfSeveralLayersShareOneBase) {
  const MoELayer expected = kit::RandomLayer(Adapted("int8")).value();
  MoELayer base =
      MoELayer::CreateEmpty(TinyConfig("softmax_top_k", "int8")).value();
  Json::Value options;
  options["lora_rank"] = 3;
  MoELayer adapted = base.WithOptions(options).value();
  EXPECT_EQ(*adapted.parameters().Find("experts.down"),
            *base.parameters().Find("experts.down"));
  Context context(1);
  for (const StoredParameter& stored : StoredLayer::Of(expected).parameters) {
    MoELayer& owner = stored.spec.adapter ? adapted : base;
    ASSERT_OK(
        stored.CopyTo(context, **owner.parameters().Find(stored.spec.name)));
  }
  base = MoELayer::Create(TinyConfig()).value();
  const kit::Sample sample = kit::Sample::Random(9, kWidth);
  EXPECT_OK(kit::Compare(kit::RunBothPasses(adapted, sample).value(),
                         kit::RunBothPasses(expected, sample).value()));
}

}  // namespace
}  // namespace moe
