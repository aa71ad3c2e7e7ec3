#include "tools/cli/sweep.h"

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "moe/base/status.h"
#include "moe/config/json.h"
#include "tools/cli/parser.h"
#include "tools/cli/text.h"
#include "tools/cli/training_flags.h"

namespace moe::cli {
namespace {

constexpr size_t kMostCandidates = 1000;

struct Setting {
  std::string key;
  std::vector<std::string> values;
};

absl::StatusOr<std::vector<Setting>> ParseSettings(
    std::span<const std::string> words) {
  std::vector<Setting> settings;
  for (const std::string& word : words) {
    const size_t equals = word.find('=');
    const std::string value = word.substr(equals + 1);
    if (equals != std::string::npos) {
      const std::string key = word.substr(0, equals);
      if (std::ranges::count(settings, key, &Setting::key) > 0)
        return UsageError(absl::StrCat("--set has ", key, " twice"));
      settings.push_back({key});
    }
    if (settings.empty() || settings.back().key.empty() || value.empty()) {
      return UsageError(
          absl::StrCat("--set has \"", word, "\", but must be KEY=A,B"));
    }
    settings.back().values.push_back(value);
  }
  return settings;
}

absl::StatusOr<LayerConfig> WithValue(const LayerConfig& config,
                                      const std::string& key,
                                      const std::string& value) {
  if (key == "seed") return Invalid("seeds are set by --seed and --seeds");
  Json::Value json = config.ToJson();
  const bool bare = !json.isMember(key) && key.find('.') == std::string::npos;
  Json::Value* member = bare ? &json["router"] : &json;
  for (const std::string_view part : absl::StrSplit(key, '.')) {
    if (!member->isObject() && !member->isNull())
      return Invalid("the config has no such key");
    member = &(*member)[std::string(part)];
  }
  // What is not JSON is a string.
  const absl::StatusOr<Json::Value> parsed =
      ParseJson(absl::StrCat(R"({"value": )", value, "}"));
  *member = parsed.ok() ? (*parsed)["value"] : Json::Value(value);
  MOE_ASSIGN_OR_RETURN(LayerConfig changed, LayerConfig::FromJson(json));
  MOE_RETURN_IF_ERROR(MoELayer::Describe(changed).status());
  return changed;
}

absl::StatusOr<Candidate> Variant(Candidate candidate, const std::string& key,
                                  const std::string& value,
                                  const TrainerOptions& usual) {
  absl::StrAppend(&candidate.name, " ", Printable(key + "=" + value));
  TrainerOptions training = candidate.training.value_or(usual);
  if (double* option = TrainingOption(
          training, "--" + absl::StrReplaceAll(key, {{"_", "-"}}))) {
    if (!absl::SimpleAtod(value, option)) return Invalid("is not a number");
    MOE_RETURN_IF_ERROR(training.Check());
    candidate.training = training;
    return candidate;
  }
  MOE_ASSIGN_OR_RETURN(candidate.layer, WithValue(candidate.layer, key, value));
  return candidate;
}

absl::StatusOr<std::vector<Candidate>> SweepOne(
    std::span<const Candidate> candidates, const Setting& setting,
    const TrainerOptions& training) {
  std::vector<Candidate> swept;
  absl::Status refusal;
  bool any_takes_all = false;
  for (const Candidate& candidate : candidates) {
    const size_t before = swept.size();
    absl::Status status;
    for (const std::string& value : setting.values) {
      absl::StatusOr<Candidate> variant =
          Variant(candidate, setting.key, value, training);
      status.Update(Within(absl::StrCat("--set ", setting.key, "=", value,
                                        " for ", candidate.name),
                           variant.status()));
      if (variant.ok()) swept.push_back(*std::move(variant));
    }
    any_takes_all |= status.ok();
    refusal.Update(status);
    if (swept.size() == before) {
      swept.push_back(candidate);
    } else if (!status.ok()) {
      return UsageError(status.message());
    }
    if (swept.size() > kMostCandidates) {
      return UsageError(absl::StrCat("--set gives more than ", kMostCandidates,
                                     " candidates"));
    }
  }
  if (!any_takes_all) return UsageError(refusal.message());
  return swept;
}

}  // namespace

absl::StatusOr<std::vector<Candidate>> Sweep(std::vector<Candidate> candidates,
                                             std::span<const std::string> words,
                                             const TrainerOptions& training) {
  MOE_ASSIGN_OR_RETURN(const std::vector<Setting> settings,
                       ParseSettings(words));
  for (const Setting& setting : settings) {
    MOE_ASSIGN_OR_RETURN(candidates, SweepOne(candidates, setting, training));
  }
  return candidates;
}

}  // namespace moe::cli
