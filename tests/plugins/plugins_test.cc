// Loading plugins from files, and the conformance checks on broken ones.

#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "moe/plugin/loader.h"
#include "moe/plugin/router.h"
#include "tests/kit/conformance.h"
#include "tests/kit/matchers.h"
#include "tests/kit/trial.h"

namespace moe::kit {
namespace {

namespace fs = std::filesystem;

const fs::path kFolder = "tests/plugins";

class InFourGroups final : public Router {
 public:
  explicit InFourGroups(Setup& /*setup*/) {
    gating_.groups = {.count = 4, .kept = 1};
  }
};

MOE_REGISTER_ROUTER(InFourGroups, "in_four_groups", "keeps one group of four");

TEST(Plugin, GroupsMustSuitTheExperts) {
  const auto create = [](int experts) {
    return MoELayer::FromJson(absl::StrCat(
        R"({"d_model": 8, "router": {"type": "in_four_groups", "top_k": 2},
            "experts": {"hidden": 8, "count": )",
        experts, "}}"));
  };
  EXPECT_OK(create(8));
  EXPECT_REFUSED(create(10), "must divide the 10 experts");
  EXPECT_REFUSED(create(4), "keep 2 experts or more");
}

TEST(Loader, RefusesWhatIsNotAWholeLibrary) {
  const fs::path path = fs::path(::testing::TempDir()) / "plugin.so";
  EXPECT_REFUSED(LoadPlugin(path), "plugin.so: No such file");
  EXPECT_REFUSED(LoadPlugin(kFolder), "directory");
  std::ofstream(path) << "int main() {}\n";
  EXPECT_REFUSED(LoadPlugin(path), "plugin.so: cannot load it");
  std::ofstream(path) << std::ifstream(kFolder / "flawed.so").rdbuf();
  fs::resize_file(path, fs::file_size(path) / 8);
  EXPECT_REFUSED(LoadPlugin(path), "cut short");
}

TEST(Loader, RefusesAnotherInterfaceVersion) {
  EXPECT_REFUSED(
      LoadPlugin(kFolder / "outdated.so"),
      "outdated.so: it was built for interface version 0123456789ab");
}

TEST(Loader, RefusesAFileThatRegistersNothing) {
  EXPECT_REFUSED(LoadPlugin(kFolder / "empty.so"), "registers no router");
}

TEST(Loader, RefusesATakenNameAndThenAddsNothing) {
  const Registry<Router>& routers = Registry<Router>::Global();
  const auto before = routers.Names();
  EXPECT_REFUSED(LoadPlugin(kFolder / "clashing.so"),
                 "there is already a router named");
  EXPECT_EQ(routers.Names(), before);
  EXPECT_OK(routers.Find("hash"));
}

TEST(Loader, TakesABareFileNameAndTheSameFileTwice) {
  const fs::path home = fs::current_path();
  fs::current_path(kFolder);
  EXPECT_OK(LoadPlugin("flawed.so"));
  fs::current_path(home);
  EXPECT_OK(LoadPlugin(kFolder / "flawed.so"));
  EXPECT_OK(Registry<Router>::Global().Find("flawed"));
}

// What the checks have to say of a flaw, one line each.
std::string Complaints(std::string_view section, std::string_view flaw,
                       std::string_view type = "flawed") {
  EXPECT_OK(LoadPlugin(kFolder / "flawed.so"));
  const LayerConfig config =
      ConfigWith(kSmallLayer,
                 absl::StrCat(R"({")", section, R"(": {"type": ")", type,
                              R"(", "flaw": ")", flaw, R"("}})"))
          .value();
  std::string complaints;
  for (const ConformanceCheck& check : ConformanceChecks()) {
    if (const absl::Status status = check.run(config); !status.ok()) {
      absl::StrAppend(&complaints, check.name, ": ", status.message(), "\n");
    }
  }
  return complaints;
}

TEST(Conformance, AcceptsCorrectPluginsFromAFile) {
  EXPECT_EQ(Complaints("router", "none"), "");
  EXPECT_EQ(Complaints("experts", "none"), "");
  EXPECT_EQ(Complaints("router", "none", "learned"), "");
  EXPECT_EQ(Complaints("router", "estimate", "learned"), "");
}

TEST(Conformance, SaysWhatIsWrongWithALearnedOrStatefulRouter) {
  for (const auto& [flaw, complaint] : {
           std::pair("wrong_gain", "the gradient of router.gain"),
           {"forgets_input", "the gradient of the input"},
           {"idle_parameter", "computes no gradient for router.idle"},
           {"flipped_estimate", "has the wrong sign"},
           {"flipped_loss", "for the router's own loss: the gradient of"},
           {"writes_buffer", "a const call changes the router"},
           {"counts_for_update", "a const call changes the router"},
           {"drops_state", "decoding a token at a time differs"},
       }) {
    EXPECT_THAT(Complaints("router", flaw, "learned"),
                ::testing::HasSubstr(complaint))
        << flaw;
  }
}

TEST(Conformance, SaysWhatIsWrongWithABrokenPlugin) {
  struct Case {
    const char* section;
    const char* flaw;
    const char* complaint;
  };
  for (const auto& [section, flaw, complaint] : {
           Case{"router", "bad_id",
                "the router \"flawed\": token 0 goes to expert 6, but"},
           {"router", "repeats", "token 0 goes to expert 0 twice"},
           {"router", "counts_calls", "a second run differs"},
           {"router", "peeks", "a token depends on the others"},
           {"router", "hides_nan", "has NaN, but its output hides that"},
           {"router", "spreads_nan", "NaN spreads to other tokens"},
           {"router", "wrong_slope", "the gradient of router.weight"},
           {"router", "unsaved_state", "keep all state in buffers"},
           {"router", "divides_by_zero", "no tokens spoils router.mean_load"},
           {"experts", "stops_half_way", "the gradient of experts.up"},
           {"experts", "assumes_a_backend", "eigen disagrees with highway"},
       }) {
    EXPECT_THAT(Complaints(section, flaw), ::testing::HasSubstr(complaint))
        << flaw;
  }
}

}  // namespace
}  // namespace moe::kit
