#include "moe/io/layer_file.h"

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "moe/io/convert.h"
#include "moe/training/checkpoint.h"
#include "tests/io/files.h"
#include "tests/kit/backends.h"
#include "tests/kit/matchers.h"

namespace moe {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;

// Odd widths, and more rows than are read at once.
LayerConfig Config(const std::string& format, int64_t d_model = 131) {
  LayerConfig config = LayerConfig::FromText(R"({
      "d_model": 1, "router": {"type": "sigmoid_aux_free", "top_k": 1},
      "experts": {"count": 2, "hidden": 3, "bias": true},
      "shared_experts": {"count": 1, "weights": "bf16"}})")
                           .value();
  config.d_model = d_model;
  config.experts.weights = Format::FromName(format).value();
  return config;
}

std::map<std::string, std::vector<float>> ValuesOf(const MoELayer& layer) {
  std::map<std::string, std::vector<float>> values;
  for (int64_t i = 0; i < layer.parameters().size(); ++i) {
    values[layer.parameters()[i].spec().name] =
        layer.parameters()[i].ToFloats();
  }
  return values;
}

fs::path Saved(const MoELayer& layer) {
  fs::path path = files::NewFolder() / "layer";
  EXPECT_OK(SaveLayer(layer, path));
  return path;
}

StoredLayer Opened(const fs::path& path) {
  return LayerFile::Open(path).value().Layer(0).value();
}

using Metadata = std::map<std::string, std::string>;

absl::Status OpenEdited(
    const std::function<void(files::RawTensors&, Metadata&)>& edit) {
  const fs::path path = Saved(MoELayer::Create(Config("f32")).value());
  files::RawTensors tensors = files::ReadTensors(path);
  const SafetensorsReader reader = SafetensorsReader::Open(path).value();
  Metadata metadata(reader.metadata().begin(), reader.metadata().end());
  edit(tensors, metadata);
  files::WriteTensors(path, tensors, metadata);
  const absl::StatusOr<LayerFile> file = LayerFile::Open(path);
  return file.ok() ? file->Layer(0).status() : file.status();
}

TEST(LayerFile, KeepsEveryFormatBitForBitOnEveryBackend) {
  for (const std::string& format : Format::Names()) {
    MoELayer layer = MoELayer::Create(Config(format)).value();
    Context context(1);
    ASSERT_OK(layer.parameters()
                  .Find("router.selection_bias")
                  .value()
                  ->Assign(context, {{7.0F, 7.01F}}));
    const fs::path path = Saved(layer);
    for (const std::string& backend : kit::BackendsUnderTest()) {
      LayerConfig config = Opened(path).config;
      config.backend = {.type = backend, .threads = 3};
      const MoELayer loaded = Opened(path).Load(config).value();
      EXPECT_EQ(ValuesOf(loaded), ValuesOf(layer)) << format << " " << backend;
      EXPECT_TRUE(files::Read(Saved(loaded)) == files::Read(path))
          << format << " " << backend;
    }
  }
}

TEST(LayerFile, HasTheEarliestVersionThatHoldsItsLayers) {
  const auto version = [](const std::vector<LayerConfig>& configs) {
    Context context(1);
    SafetensorsWriter writer;
    std::deque<MoELayer> layers;
    for (const LayerConfig& config : configs) {
      layers.push_back(MoELayer::Create(config).value());
      AddLayer(writer, context, std::ssize(layers),
               StoredLayer::Of(layers.back()));
    }
    return writer.metadata().at("moekit.format_version");
  };
  LayerConfig mixed = Config("int8");
  mixed.experts.options["down_weights"] = "bf16";
  EXPECT_EQ(version({Config("int8"), Config("fp8")}), "1");
  EXPECT_EQ(version({Config("int4"), Config("f32")}), "2");
  EXPECT_EQ(version({Config("f32"), mixed}), "2");
}

TEST(LayerFile, NeverReplacesAFileThatHoldsMore) {
  Context context(1);
  const MoELayer layer = MoELayer::Create(Config("int8")).value();
  const Trainer trainer =
      Trainer::Create(MoELayer::Create(Config("f32")).value()).value();
  const fs::path path = files::NewFolder() / "file";
  const auto expect_kept = [&](const std::string& lost) {
    const std::string before = files::Read(path);
    EXPECT_REFUSED(SaveLayer(layer, path), "holds \"" + lost);
    EXPECT_TRUE(files::Read(path) == before) << lost;
    fs::remove(path);
  };
  ASSERT_OK(SaveLayer(trainer.layer(), path));
  ASSERT_OK(SaveLayer(layer, path));
  ASSERT_OK(SaveCheckpoint(context, trainer, path));
  ASSERT_OK(SaveCheckpoint(context, trainer, path));
  expect_kept("training.0");

  CheckpointWriter two(context);
  two.AddTrainer(trainer);
  two.AddTrainer(trainer);
  ASSERT_OK(two.Write(path));
  EXPECT_REFUSED(SaveCheckpoint(context, trainer, path), "would be lost");
  expect_kept("layers.1.config");

  SafetensorsWriter annotated;
  const std::vector<float> mine = {1};
  AddLayer(annotated, context, 0, StoredLayer::Of(layer));
  annotated.Add("mine", {1}, mine);
  ASSERT_OK(annotated.Write(path));
  expect_kept("mine");

  files::WriteTensors(path, {{"layers.0.ffn.gate.weight",
                              files::RawTensor::Floats({1}, mine)}});
  expect_kept("layers.0.ffn");
}

TEST(LayerFile, StoresFloatsAsOrdinaryTensors) {
  const MoELayer layer = MoELayer::Create(Config("f16")).value();
  const fs::path path = Saved(layer);
  const files::RawTensor stored =
      files::ReadTensors(path).at("layers.0.experts.gate_up");
  EXPECT_EQ(stored.type, ElementType::kF16);
  EXPECT_THAT(stored.shape, ElementsAre(2, 6, 131));
  EXPECT_EQ(files::Values(path, "layers.0.experts.gate_up"),
            ValuesOf(layer).at("experts.gate_up"));
}

// A layer for each format, beside the values that its parameters stand for.
absl::Status WriteEveryFormat(const fs::path& path) {
  Context context(2);
  SafetensorsWriter writer;
  std::deque<MoELayer> layers;
  std::deque<std::vector<float>> values;
  for (const std::string& format : Format::Names()) {
    const int64_t index = 2 * std::ssize(layers);
    // Over 512 columns, which is several blocks in every format.
    LayerConfig config = Config(format, 521);
    if (format == "int4") config.experts.options["down_weights"] = "int8";
    const MoELayer& layer =
        layers.emplace_back(MoELayer::Create(config).value());
    AddLayer(writer, context, index, StoredLayer::Of(layer));
    values.push_back(ValuesOf(layer).at("experts.gate_up"));
    writer.Add("values." + format, {std::ssize(values.back())}, values.back());
    if (format != "int4") continue;
    values.push_back(ValuesOf(layer).at("experts.down"));
    writer.Add("values.down", {std::ssize(values.back())}, values.back());
  }
  writer.SetMetadata("note", "mine");
  return writer.Write(path);
}

void ExpectEveryFormat(const fs::path& path) {
  const LayerFile file = LayerFile::Open(path).value();
  EXPECT_EQ(file.reader().Metadata("note").value(), "mine");
  ASSERT_GE(file.Layers().size(), 8);
  for (const int64_t index : file.Layers()) {
    const MoELayer layer = file.Layer(index).value().Load().value();
    const std::string format(layer.config().experts.weights.name());
    EXPECT_TRUE(ValuesOf(layer).at("experts.gate_up") ==
                files::Values(path, "values." + format))
        << format;
    if (!layer.config().experts.options.isMember("down_weights")) continue;
    EXPECT_TRUE(ValuesOf(layer).at("experts.down") ==
                files::Values(path, "values.down"));
  }
  EXPECT_REFUSED(file.Layer(1), "the MoE layers are 0, 2, 4, 6, 8, 10");
}

TEST(LayerFile, HoldsSeveralLayersAndTheCallersOwnData) {
  // Bazel keeps this file, which is how a new version gets its fixture.
  const char* kept = std::getenv("TEST_UNDECLARED_OUTPUTS_DIR");
  const fs::path path = (kept != nullptr ? kept : files::NewFolder()) /
                        "every_format.safetensors";
  ASSERT_OK(WriteEveryFormat(path));
  ExpectEveryFormat(path);
}

TEST(LayerFile, OpensVersion1) {
  ExpectEveryFormat("tests/io/version1.safetensors");
}

TEST(LayerFile, OpensVersion2) {
  constexpr char kStored[] = "tests/io/version2.safetensors";
  EXPECT_THAT(LayerFile::Open(kStored)->Description(),
              testing::EndsWith("version 2"));
  ExpectEveryFormat(kStored);
}

// `moe train` wrote it. All that training needs must come back from it.
TEST(Checkpoint, OpensVersion1) {
  const fs::path stored = "tests/io/checkpoint1.safetensors";
  const CheckpointReader reader = CheckpointReader::Open(stored).value();
  ASSERT_EQ(reader.layers(), 2);
  EXPECT_EQ(reader.Notes().value()["last_step"], 5);
  Context context(1);
  const Trainer trainer = reader.LoadTrainer(context, 1).value();
  EXPECT_EQ(trainer.progress().steps, 5);
  EXPECT_EQ(trainer.options().adamw.learning_rate, 0.02);
  EXPECT_EQ(trainer.options().auxiliary.z, 0.01);
  EXPECT_THAT(trainer.load().lifetime().counts, ElementsAre(264, 155, 221));
  for (const auto& [name, values] : ValuesOf(trainer.layer())) {
    EXPECT_EQ(values, files::Values(stored, "layers.1." + name)) << name;
  }
  ASSERT_EQ(trainer.optimizer().states().size(), 5);
  for (const AdamWState& state : trainer.optimizer().states()) {
    const std::string name =
        "training.1.adamw." + state.parameter().spec().name;
    const auto expect = [&](AdamWState::Array array, const char* suffix) {
      EXPECT_THAT(
          state.values(array),
          ::testing::ElementsAreArray(files::Values(stored, name + suffix)))
          << name << suffix;
    };
    EXPECT_EQ(state.steps(), 5);
    expect(AdamWState::kFirstMoment, ".first_moment");
    expect(AdamWState::kSecondMoment, ".second_moment");
    if (name.ends_with("experts.down"))
      expect(AdamWState::kMasterWeights, ".master");
  }
}

TEST(LayerFile, RefusesWhatItCannotVouchFor) {
  using Tensors = files::RawTensors;
  EXPECT_REFUSED(
      OpenEdited(
          [](Tensors&, Metadata& m) { m["moekit.format_version"] = "3"; }),
      "has format version 3, but this moekit reads versions up to 2");
  EXPECT_REFUSED(OpenEdited([](Tensors&, Metadata& m) { m.clear(); }),
                 "not a moekit file");
  EXPECT_REFUSED(
      OpenEdited([](Tensors&, Metadata& m) { m["layers.0.config"] = "{}"; }),
      "layers.0.config: d_model");
  EXPECT_REFUSED(OpenEdited([](Tensors& t, Metadata&) {
                   t.erase("layers.0.experts.down");
                 }),
                 "has no tensor \"layers.0.experts.down\"");
  EXPECT_REFUSED(OpenEdited([](Tensors& t, Metadata&) {
                   t["layers.0.experts.down"].shape = {2, 3, 131};
                 }),
                 "has shape [2, 3, 131], but must be [2, 131, 3]");
  EXPECT_REFUSED(OpenEdited([](Tensors& t, Metadata&) {
                   t["layers.0.more"] = t["layers.0.experts.down"];
                 }),
                 "\"layers.0.more\" is not a parameter");
}

TEST(StoredLayer, TakesAnotherRouterButNotOtherExperts) {
  const MoELayer layer = MoELayer::Create(Config("f32")).value();
  const StoredLayer stored = StoredLayer::Of(layer);
  LayerConfig config = layer.config();
  config.seed = 99;
  config.router.type = "softmax_top_k";
  auto expected = ValuesOf(layer);
  expected.erase("router.selection_bias");
  EXPECT_EQ(ValuesOf(stored.Load(config).value()), expected);

  config.shared_experts.gated = true;
  EXPECT_REFUSED(stored.Load(config), "needs shared_gate.weight");
  config.shared_experts = {};
  EXPECT_REFUSED(stored.Load(config), "the model has shared_experts.");
  config.experts.hidden = 4;
  EXPECT_REFUSED(stored.Load(config),
                 "of shape [2, 8, 131], but the model's is [2, 6, 131]");
}

StoredLayer Converted(const MoELayer& layer, const LayerConfig& config,
                      const std::function<void(const Rounding&)>& report) {
  StoredLayer stored = StoredLayer::Of(layer);
  stored.config = config;
  for (StoredParameter& parameter : stored.parameters) {
    if (parameter.spec.name.starts_with("experts.") &&
        parameter.spec.shape.size() == 3)
      parameter = Convert(parameter, config.experts.weights, report).value();
  }
  return stored;
}

TEST(Convert, EqualsQuantisingAtLoadAndReportsItsError) {
  const MoELayer layer = MoELayer::Create(Config("f32")).value();
  LayerConfig config = Config("int4");
  config.backend.threads = 1;
  Rounding rounding;
  const StoredLayer converted =
      Converted(layer, config, [&](const Rounding& part) { rounding += part; });
  const auto after = ValuesOf(converted.Load().value());
  EXPECT_EQ(after, ValuesOf(StoredLayer::Of(layer).Load(config).value()));

  const auto before = ValuesOf(layer);
  double errors = 0;
  double weights = 0;
  for (const char* name : {"experts.gate_up", "experts.down"}) {
    for (size_t i = 0; i < before.at(name).size(); ++i) {
      errors += std::pow(after.at(name)[i] - before.at(name)[i], 2);
      weights += std::pow(before.at(name)[i], 2);
    }
  }
  EXPECT_GT(errors, 0);
  EXPECT_NEAR(rounding.RelativeError(), std::sqrt(errors / weights), 1e-6);
}

TEST(Convert, RefusesAWeightThatWouldNotBeFinite) {
  MoELayer layer = MoELayer::Create(Config("f32")).value();
  Parameter& down = *layer.parameters().Find("experts.down").value();
  Context context(1);
  for (const auto& [format, weight] :
       {std::pair("int8", NAN), std::pair("f16", 1e6F)}) {
    std::vector<float> values(down.spec().size());
    values.back() = weight;
    ASSERT_OK(down.Assign(context, values));
    EXPECT_REFUSED(
        Converted(layer, Config(format), [](const Rounding&) {}).Load(),
        "row 130 of expert 1 in experts.down");
  }
}

}  // namespace
}  // namespace moe
