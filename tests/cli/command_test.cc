#include <algorithm>
#include <cmath>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "moe/base/memory.h"
#include "moe/config/config.h"
#include "moe/config/json.h"
#include "moe/io/layer_file.h"
#include "tests/cli/run_moe.h"
#include "tests/io/files.h"
#include "tests/kit/matchers.h"
#include "tools/cli/text.h"

namespace moe::cli {
namespace {

namespace fs = std::filesystem;
using Arguments = std::vector<std::string>;
using files::RawTensor;
using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

// 9 tokens of width 24, and 3 of 8 experts.
constexpr char kModel[] = "tests/pretrained/cases/deepseek_v3";
constexpr char kCase[] = "tests/pretrained/cases/deepseek_v3/case.safetensors";

std::string Succeed(const Arguments& arguments,
                    const std::string& prelude = ":") {
  const Outcome outcome = RunMoe(arguments, prelude);
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(outcome.err, "");
  return outcome.out;
}

void ExpectFailure(const Arguments& arguments, int status,
                   const std::string& message,
                   const std::string& prelude = ":") {
  const Outcome outcome = RunMoe(arguments, prelude);
  EXPECT_EQ(outcome.status, status) << message;
  EXPECT_THAT(outcome.err, HasSubstr(message));
  EXPECT_EQ(std::ranges::count(outcome.err, '\n'), 1) << outcome.err;
}

// The output file of `moe run` with these further arguments.
fs::path Result(Arguments arguments) {
  fs::path path = files::NewFolder() / "out";
  arguments.insert(arguments.begin(), {"run", "--output", path});
  Succeed(arguments);
  return path;
}

fs::path CaseWith(const std::function<void(files::RawTensors&)>& edit) {
  files::RawTensors tensors = files::ReadTensors(kCase);
  edit(tensors);
  fs::path path = files::NewFolder() / "in";
  files::WriteTensors(path, tensors);
  return path;
}

fs::path ConfigFile(const std::string& text) {
  fs::path path = files::NewFolder() / "layer.json";
  files::Write(path, text);
  return path;
}

TEST(Command, HelpShowsOnlyWhatApplies) {
  EXPECT_THAT(Succeed({"--help"}),
              AllOf(HasSubstr("  run "), HasSubstr("  quantize ")));
  EXPECT_EQ(Succeed({}), Succeed({"--help"}));
  EXPECT_THAT(Succeed({"run", "--help"}),
              AllOf(HasSubstr("--input FILE"), Not(HasSubstr("--json"))));
  EXPECT_THAT(Succeed({"help", "inspect"}),
              AllOf(HasSubstr("--json"), Not(HasSubstr("--input"))));
}

TEST(Command, MistakesInTheArgumentsExitWith2) {
  ExpectFailure({"rnu"}, 2, "did you mean \"run\"");
  ExpectFailure({"run", "--inptu=x"}, 2, "did you mean \"--input\"");
  ExpectFailure({"run", "--json"}, 2, "unknown flag \"--json\"");
  ExpectFailure({"run", "stray\nword"}, 2,
                "unexpected argument \"stray\\nword\"");
  ExpectFailure({"run", "--output"}, 2, "--output: 1 required FILE missing");
  ExpectFailure({"run", "--output", ""}, 2, "--output needs a value");
  ExpectFailure({"run", "--output", "--threads=1"}, 2,
                "--output needs a value");
  ExpectFailure({"run", "--threads", "many"}, 2,
                "--threads cannot be \"many\"");
  ExpectFailure({"run", "--threads", "-1"}, 2, "--threads is -1");
  ExpectFailure({"run", "--layer", "1"}, 2, "--layer needs --model");
  ExpectFailure({"run", "--router", "x"}, 2, "softmax_top_k");
  ExpectFailure({"run", "--backend", "x"}, 2, "eigen");
  ExpectFailure({"run", "--weights", "x"}, 2, "bf16");
  ExpectFailure({"inspect"}, 2, "name one model");
  ExpectFailure({"quantize", kModel, "--weights", "int8"}, 2, "--output");
}

TEST(Command, ReadsFlagsAsPeopleWriteThem) {
  // The last value counts, a leading zero is no octal, and "_" is "-".
  EXPECT_THAT(Succeed({"run", "--threads", "2", "--threads=010"}),
              HasSubstr("threads=10"));
  EXPECT_THAT(Succeed({"bench", "--router_only", "--hot_share=0", "--json",
                       "--tokens=3", "--seconds", "0"}),
              HasSubstr("\"tokens\":3"));
  EXPECT_THAT(Succeed({"inspect", "--json", kModel}), HasSubstr("d_model"));
}

TEST(Command, OtherFailuresExitWith1) {
  ExpectFailure({"run", "--config", "absent.json"}, 1, "absent.json");
  ExpectFailure({"run", "--model", "absent"}, 1, "absent");
  ExpectFailure({"run", "--model", kModel, "--layer", "0"}, 1,
                "the MoE layers are 1");
  const fs::path config = ConfigFile(
      R"({"d_model": 8, "router": {"top_k": 1, "scael": 2}, "experts": {"count": 2, "hidden": 4}})");
  ExpectFailure({"run", "--config", config}, 1,
                "layer.json: router: unknown key \"scael\"");
  ExpectFailure({"run", "--config", config, "--router", "node_limited"}, 1,
                "\"scael\"");
}

TEST(Command, RefusesALayerLargerThanMemory) {
  const fs::path config = ConfigFile(
      R"({"d_model": 65536, "router": {"top_k": 1}, "experts": {"count": 4096, "hidden": 65536}})");
  ExpectFailure({"run", "--config", config}, 1,
                "out of memory: the layer needs 211.1 TB");
}

TEST(Command, SaysWhatDoesNotFitUnderALimit) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer cannot start under these limits";
#endif
  const auto with_hidden = [](const std::string& hidden) {
    return ConfigFile(R"({"d_model": 64, "router": {"top_k": 8},
        "backend": {"threads": 1}, "experts": {"count": 8, "hidden": )" +
                      hidden + "}}");
  };
  const fs::path small = with_hidden("16384");  // 101 MB.
  const fs::path input = files::NewFolder() / "in";
  constexpr size_t kTokens = 4096;
  files::WriteTensors(
      input, {{"input", RawTensor::Floats({kTokens, 64},
                                          std::vector<float>(kTokens * 64))}});
  for (const std::string limit : {"ulimit -v", "ulimit -d"}) {
    const auto expect = [&](const Arguments& arguments,
                            const std::string& text) {
      ExpectFailure(arguments, 1, text, limit + " 300000");
    };
    expect({"run", "--config", with_hidden("65536")},
           " MB free under " + limit);
    expect({"run", "--config", small, "--input", input}, "memory: the batch");
    expect({"train", "--config", small}, "training this model needs 805.3 MB");
    expect({"bench", "--config", small}, "the layer fits, but not the copies");
    expect({"bench", "--config", small, "--train"}, "training the layer needs");
    expect({"bench", "--config", small, "--tokens", "1000000"},
           "a batch of 1000000 tokens needs 516.0 MB");
  }
}

TEST(Command, AFailedWriteIsAnErrorNotASignal) {
  const fs::path folder = files::NewFolder();
  files::Write(folder / "out", "old");
  ExpectFailure({"run", "--output", folder / "out"}, 1, "File too large",
                "ulimit -f 1");
  EXPECT_EQ(files::Read(folder / "out"), "old");
  EXPECT_THAT(files::List(folder), ElementsAre("out"));
  // A pipe whose only reader has gone.
  ExpectFailure(
      {"list"}, 1, "standard output",
      "cd " + folder.string() + "; mkfifo pipe; exec 3<>pipe >pipe 3<&-");
}

TEST(Command, RelativePathsStartWhereBazelRunWasTyped) {
  const fs::path folder = files::NewFolder();
  const fs::path runfiles = folder / "moe.runfiles";
  fs::create_directory(runfiles);
  Succeed({"run", "--output", "out"},
          "export BUILD_WORKING_DIRECTORY=" + folder.string() + "; cd " +
              runfiles.string());
  EXPECT_TRUE(fs::exists(folder / "out"));
}

TEST(Run, WithNoArgumentsDescribesTheBuiltInLayer) {
  EXPECT_THAT(Succeed({"run"}),
              AllOf(HasSubstr("6,692,864 total, 1,974,272 active"),
                    HasSubstr("|####"), HasSubstr("tokens/s")));
}

TEST(Run, GivesTheSameFileForAnyNumberOfThreads) {
  EXPECT_TRUE(files::Read(Result({"--threads=1"})) ==
              files::Read(Result({"--threads=3"})));
}

TEST(Run, WritesGradientsOnlyWhenGivenOne) {
  const fs::path input =
      CaseWith([](auto& tensors) { tensors.erase("grad_output"); });
  const files::RawTensors written =
      files::ReadTensors(Result({"--model", kModel, "--input", input}));
  EXPECT_EQ(written.size(), 3);
  EXPECT_EQ(written.at("topk_ids").type, ElementType::kI32);
  EXPECT_THAT(written.at("topk_weights").shape, ElementsAre(9, 3));
}

TEST(Run, PaddingGetsZerosAndNoExperts) {
  const fs::path input = CaseWith([](auto& tensors) {
    tensors["mask"] = {
        ElementType::kBool, {9}, std::string(1, '\0') + std::string(8, '\1')};
    tensors["input"].bytes.replace(0, 4, RawTensor::Floats({1}, {NAN}).bytes);
  });
  const fs::path result = Result({"--model", kModel, "--input", input});
  for (const char* name : {"output", "grad_input"}) {
    std::vector<float> expected = files::Values(kCase, name);
    std::fill_n(expected.begin(), 24, 0);
    EXPECT_LT(files::RelativeError(files::Values(result, name), expected), 1e-5)
        << name;
  }
  const std::vector<float> ids = files::Values(result, "topk_ids");
  EXPECT_THAT(std::vector(ids.begin(), ids.begin() + 3), Each(-1));
}

TEST(Run, TakesNoTokens) {
  const fs::path input = CaseWith([](auto& tensors) {
    tensors["input"] = tensors["grad_output"] = RawTensor::Floats({0, 24}, {});
  });
  const fs::path result = Result({"--model", kModel, "--input", input});
  EXPECT_THAT(files::ReadTensors(result).at("topk_ids").shape,
              ElementsAre(0, 3));
  EXPECT_THAT(files::Values(result, "grad.router"),
              AllOf(testing::SizeIs(8 * 24), Each(0)));
}

TEST(Run, NamesWhatIsWrongWithTheInput) {
  const auto refused = [](const std::string& message,
                          const std::function<void(files::RawTensors&)>& edit) {
    ExpectFailure({"run", "--model", kModel, "--input", CaseWith(edit)}, 1,
                  message);
  };
  refused("has no tensor \"input\"", [](auto& t) { t.erase("input"); });
  refused("[18, 12], but the layer takes [tokens, 24]",
          [](auto& t) { t["input"].shape = {18, 12}; });
  refused("is I32, but must hold floats",
          [](auto& t) { t["input"].type = ElementType::kI32; });
  refused("\"grad_output\" has shape [24, 9]",
          [](auto& t) { t["grad_output"].shape = {24, 9}; });
  refused("\"mask\" has shape [1]",
          [](auto& t) { t["mask"] = RawTensor::Floats({1}, {1}); });
  refused("all 0, as an additive mask may", [](auto& t) {
    t["mask"] = RawTensor::Floats({9}, std::vector(9, 0.0F));
  });
  refused("\"mask\" holds -inf", [](auto& t) {
    t["mask"] = RawTensor::Floats({9}, std::vector(9, -INFINITY));
  });
  ExpectFailure({"run", "--model", "tests/pretrained/cases/deepseek_v4_hash",
                 "--input", kCase},
                1, "token");
}

TEST(Run, NeverReplacesItsInputs) {
  const fs::path folder = files::NewFolder();
  for (const std::string& name : files::List(kModel)) {
    files::Write(folder / name, files::Read(fs::path(kModel) / name));
  }
  for (const std::string& name : files::List(folder)) {
    ExpectFailure(
        {"run", "--model", folder, "--input", folder / "case.safetensors",
         "--output", folder / "." / name},
        2, "which is an input");
  }
  ExpectFailure({"quantize", folder, "--weights=int8", "--output",
                 folder / "model.safetensors"},
                2, "which is an input");
}

TEST(Command, ReplacesOnlyAFileOfTheKindThatItWrites) {
  const fs::path layers = files::NewFolder() / "layers";
  const fs::path shard = files::NewFolder() / "shard";
  const fs::path results = Result({});
  files::Write(shard, files::Read(fs::path(kModel) / "model.safetensors"));
  const auto quantize = [](const fs::path& output) {
    return Arguments{"quantize", kModel, "--weights=int8", "--output", output};
  };
  Succeed(quantize(layers));
  for (const Arguments& arguments : {Arguments{"run", "--output", layers},
                                     Arguments{"run", "--output", shard},
                                     Arguments{"compare", "--report", layers},
                                     quantize(shard), quantize(results)}) {
    ExpectFailure(arguments, 2, "holds other tensors, which would be lost");
  }
}

// The model, with its tensors in a shard of that name.
fs::path ShardedAs(const std::string& shard) {
  fs::path folder = files::NewFolder();
  const fs::path model = kModel;
  files::Write(folder / "config.json", files::Read(model / "config.json"));
  files::Write(folder / shard, files::Read(model / "model.safetensors"));
  Json::Value index;
  for (const auto& [name, tensor] : files::ReadTensors(folder / shard))
    index["weight_map"][name] = shard;
  files::Write(folder / "model.safetensors.index.json", ToJsonText(index));
  return folder;
}

TEST(Quantize, LeavesAShardedModelAsItIs) {
  const fs::path folder = ShardedAs("layers-0.safetensors");
  const auto to = [&](const std::string& name) {
    return Arguments{"quantize", folder, "--weights=int8", "--output",
                     folder / name};
  };
  ExpectFailure(to("layers-0.safetensors"), 2, "which is an input");
  ExpectFailure(to("model.safetensors"), 2, "would be taken for a part of");
  Succeed(to("model-int8.safetensors"));
  Succeed(to("model-int8.safetensors"));
  EXPECT_THAT(Succeed({"inspect", folder / "layers-0.safetensors"}),
              HasSubstr("deepseek_v3"));
}

TEST(Run, TakesNoConfigForAModelsAndKeepsItsScaleGroup) {
  const fs::path folder = files::NewFolder();
  files::Write(folder / "config.json",
               R"({"d_model": 32, "router": {"top_k": 1},
      "experts": {"count": 2, "hidden": 8, "scale_group": 16}})");
  const Arguments run = {"run",
                         "--config",
                         folder / "config.json",
                         "--output",
                         folder / "model.safetensors",
                         "--weights=fp8"};
  Succeed(run);
  Succeed(run);
  files::Write(folder / "fp8.json", R"({"d_model": 32, "router": {"top_k": 1},
      "experts": {"count": 2, "hidden": 8, "scale_group": 16, "weights": "fp8"}})");
  EXPECT_EQ(files::Read(folder / "model.safetensors"),
            files::Read(Result({"--config", folder / "fp8.json"})));
}

TEST(Run, SwapsInAnyRouter) {
  for (const std::string& router : Registry<Router>::Global().Names()) {
    EXPECT_THAT(Succeed({"run", "--model", kModel, "--router", router}),
                AllOf(HasSubstr(router + ","), HasSubstr("scale=2.5")));
  }
}

TEST(Inspect, CountsParametersAndMemory) {
  // A router of 8 x 24, and 8 + 1 experts of 3 x 7 x 24, of which a token uses
  // 3 + 1.
  EXPECT_THAT(Succeed({"inspect", kModel}),
              AllOf(HasSubstr("MoE layers: 1\n"), HasSubstr("node_limited"),
                    HasSubstr("4,728 total, 2,208 active a token, 18.9 kB"),
                    HasSubstr("  int4 ")));
}

TEST(Inspect, PrintsAConfigThatRunsTheSameWeights) {
  const std::string json = Succeed({"inspect", kModel, "--json"});
  EXPECT_EQ(LayerConfig::FromText(json).value().router.options["node_groups"],
            4);
  EXPECT_TRUE(
      files::Read(Result({"--model", kModel, "--config", ConfigFile(json)})) ==
      files::Read(Result({"--model", kModel})));
}

TEST(Memory, GivesTheSameBitsAndRefusesWhatCannotWork) {
  EXPECT_TRUE(files::Read(Result({"--model", kModel, "--input", kCase,
                                  "--memory=5kB", "--weights=int8"})) ==
              files::Read(Result(
                  {"--model", kModel, "--input", kCase, "--weights=int8"})));
  EXPECT_THAT(Succeed({"run", "--model", kModel, "--memory=1MiB"}),
              HasSubstr("16 misses"));
  ExpectFailure({"run", "--memory=1MiB"}, 2, "--memory needs --model");
  ExpectFailure({"run", "--model", kModel, "--memory=lots"}, 2, "not a size");
  ExpectFailure({"run", "--model", kModel, "--memory=9"}, 1, "at least");
  ExpectFailure({"bench", "--model", kModel, "--memory=1G", "--train"}, 2,
                "--train needs all the experts");
}

TEST(Quantize, WritesAFolderButNotOverItsModel) {
  const fs::path folder = files::NewFolder();
  for (int save = 0; save < 2; ++save) {
    Succeed({"quantize", kModel, "--weights=int4", "--output", folder});
    EXPECT_EQ(files::List(folder).size(), 3);
    EXPECT_THAT(Succeed({"inspect", folder}), HasSubstr("weights=int4"));
  }
  ExpectFailure({"quantize", folder, "--weights=int8", "--output", folder}, 1,
                "is the model itself");
}

TEST(Quantize, WritesWhatQuantisingAtLoadGives) {
  for (const std::string format : {"int8", "int4"}) {
    const fs::path file = files::NewFolder() / "layers";
    EXPECT_THAT(
        Succeed({"quantize", kModel, "--weights", format, "--output", file}),
        AllOf(HasSubstr("18.9 kB"), Not(HasSubstr(" 0.000%"))));
    EXPECT_TRUE(files::Read(Result({"--model", file, "--layer=1"})) ==
                files::Read(Result({"--model", kModel, "--weights", format})));
    EXPECT_EQ(files::Values(file, "layers.1.router.weight"),
              files::Values(fs::path(kModel) / "model.safetensors",
                            "model.layers.1.mlp.gate.weight"));
    EXPECT_THAT(Succeed({"inspect", file}), HasSubstr("weights=" + format));
  }
}

TEST(Command, TakesAFormatFromAPlugin) {
  const std::string plugin = "--plugin=formats/example/int2.so";
  const fs::path file = files::NewFolder() / "layers";
  EXPECT_THAT(Succeed({"list", plugin}), HasSubstr("int2"));
  EXPECT_THAT(Succeed({"inspect", kModel, plugin}), HasSubstr("  int2 "));
  Succeed({"quantize", kModel, plugin, "--weights=int2", "--output", file});
  EXPECT_THAT(Succeed({"inspect", file, plugin}), HasSubstr("weights=int2"));
  EXPECT_TRUE(
      files::Read(Result({"--model", file, plugin})) ==
      files::Read(Result({"--model", kModel, plugin, "--weights=int2"})));
  ExpectFailure({"run", "--model", file}, 1, "int2");
}

TEST(List, ShowsPluginsAndTheirOptions) {
  const std::string text = Succeed({"list"});
  for (const char* word :
       {"highway", "eigen", "node_limited", "max_nodes_per_token", "normalize",
        "swiglu", "gate_limit", "int4", "gpt_oss"}) {
    EXPECT_THAT(text, HasSubstr(word));
  }
}

TEST(Text, FormatsNumbersAndLoads) {
  EXPECT_EQ(CountText(-123456), "-123,456");
  EXPECT_EQ(BytesText(999'999), "1.0 MB");
  EXPECT_EQ(RangesText({{0, 3, 4, 5, 7}}), "0, 3-5, 7");
  EXPECT_THAT(
      LoadChart({{4, 0, 2}}),
      HasSubstr("largest load / mean load: 2.00; idle experts: 1 of 3"));
  EXPECT_THAT(LoadChart(std::vector<int64_t>(256, 1)), HasSubstr("248-255 |"));
}

}  // namespace
}  // namespace moe::cli
