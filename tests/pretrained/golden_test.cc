// `moe run` against the answers of transformers. cases/README.md describes
// them.

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_replace.h"
#include "moe/pretrained/families.h"
#include "moe/pretrained/open_model.h"
#include "tests/cli/run_moe.h"
#include "tests/io/files.h"
#include "tests/kit/backends.h"
#include "tests/kit/matchers.h"

namespace moe {
namespace {

namespace fs = std::filesystem;

constexpr char kOwnCases[] = "tests/pretrained/cases";

fs::path CasesFolder() {
  const char* folder = std::getenv("MOE_CASES");
  return folder != nullptr ? folder : kOwnCases;
}

std::vector<std::string> CaseNames(const fs::path& folder) {
  std::vector<std::string> names = files::List(folder);
  std::erase_if(names, [&](const std::string& name) {
    return !fs::is_directory(folder / name);
  });
  return names;
}

// Checks that each row falls in weight, then puts it in the cases' order.
std::pair<std::vector<float>, std::vector<float>> RoutingById(
    const fs::path& path) {
  const int64_t top_k = files::ReadTensors(path).at("topk_ids").shape.at(1);
  std::vector<float> ids = files::Values(path, "topk_ids");
  std::vector<float> weights = files::Values(path, "topk_weights");
  for (int64_t first = 0; first < std::ssize(ids); first += top_k) {
    EXPECT_TRUE(std::is_sorted(&weights[first], &weights[first] + top_k,
                               std::greater()));
    std::set<std::pair<float, float>> row;
    for (int64_t i = first; i < first + top_k; ++i)
      row.emplace(ids[i], weights[i]);
    for (int64_t i = first; const auto& choice : row) {
      std::tie(ids[i], weights[i]) = choice;
      ++i;
    }
  }
  return {ids, weights};
}

class Golden : public testing::TestWithParam<std::string> {
 protected:
  static void ExpectAnswers(std::vector<std::string> arguments,
                            double tolerance) {
    const fs::path model = CasesFolder() / GetParam();
    const fs::path answers = model / "case.safetensors";
    const fs::path result = files::NewFolder() / "out";
    arguments.insert(arguments.begin(),
                     {"run", "--model", model, "--layer", "1", "--input",
                      answers, "--output", result});
    const cli::Outcome outcome = cli::RunMoe(arguments);
    if (pretrained::FindFamily(GetParam()).isMember("refuse")) {
      EXPECT_THAT(outcome.err, testing::HasSubstr("family " + GetParam() +
                                                  " is not supported"));
      return;
    }
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    const auto [ids, weights] = RoutingById(result);
    EXPECT_EQ(ids, files::Values(answers, "topk_ids"));
    EXPECT_LT(
        files::RelativeError(weights, files::Values(answers, "topk_weights")),
        1e-5);
    for (const char* name : {"output", "grad_input", "grad.router"}) {
      EXPECT_LT(files::RelativeError(files::Values(result, name),
                                     files::Values(answers, name)),
                tolerance)
          << name;
    }
  }
};

TEST_P(Golden, InF32OnEveryBackend) {
  for (const std::string& backend : kit::BackendsUnderTest()) {
    SCOPED_TRACE(backend);
    ExpectAnswers({"--weights", "f32", "--backend", backend}, 1e-5);
  }
}

// Narrow weights meet activations that are rounded too.
TEST_P(Golden, AsStored) {
  ExpectAnswers({"--backend", kit::BackendsUnderTest().back()}, 0.05);
}

INSTANTIATE_TEST_SUITE_P(Cases, Golden,
                         testing::ValuesIn(CaseNames(CasesFolder())),
                         [](const auto& info) {
                           return absl::StrReplaceAll(info.param, {{"-", "_"}});
                         });

TEST(OwnCases, CoverEveryFamily) {
  // These are other names for families that have a case.
  std::set<std::string> covered = {"bailing_moe", "deepseek_v41", "kimi_k2",
                                   "minimax_text_01", "step3p7"};
  for (const std::string& name : CaseNames(kOwnCases)) {
    covered.insert(
        OpenModel(fs::path(kOwnCases) / name).value()->Description());
  }
  EXPECT_THAT(covered, testing::ElementsAreArray(pretrained::FamilyNames()));
}

TEST(OwnCases, KeepTheFormatThatTheyAreStoredIn) {
  const std::pair<const char*, const char*> cases[] = {
      {"mixtral", "f32"},
      {"gpt_oss-alternate", "bf16"},
      {"gpt_oss-mxfp4", "mxfp4"},
      {"deepseek_v4-fp4", "mxfp4"},
      {"deepseek_v3-fp8", "fp8"},
      {"deepseek_v3-packed", "fp8"},
      {"mistral4-fp8_whole", "fp8"},
      {"mixtral-fp8_rows", "fp8"},
      {"qwen3_vl_moe-fp8_transposed", "fp8"},
      {"deepseek_v3-int4", "int4_grouped"},
      {"qwen3_moe-int4_asymmetric", "int4_zero_point"},
      {"qwen3_moe-int8_asymmetric", "int8_zero_point"},
      {"qwen3_moe-int8_rows", "int8_zero_point"},
      {"qwen3_moe-awq", "int4_zero_point"},
      {"qwen3_moe-gptq", "int4_zero_point"},
      {"qwen3_moe-gptq_v2_int8", "int8_zero_point"},
      {"qwen3_moe-gptq_desc_act", "f32"},
      {"qwen3_moe-nvfp4", "nvfp4"},
      {"qwen3_moe-nvfp4_modelopt", "nvfp4"},
      {"deepseek_v3-mlx_mixed", "affine3"},
      {"qwen2_moe-mlx_f16", "affine4_f16"},
      {"gpt_oss-mlx_mxfp4", "mxfp4"},
      {"nemotron_h-mlx_nvfp4", "nvfp4"}};
  for (const auto& [name, format] : cases) {
    const auto model = OpenModel(fs::path(kOwnCases) / name).value();
    EXPECT_EQ(model->Layer(1).value().config.experts.weights.name(), format)
        << name;
  }
}

}  // namespace
}  // namespace moe
