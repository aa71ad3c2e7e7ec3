#include "moe/pretrained/model_config.h"

#include <cmath>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "moe/base/names.h"
#include "moe/base/status.h"
#include "moe/config/config.h"
#include "moe/config/json.h"
#include "moe/io/input_file.h"
#include "moe/pretrained/families.h"

namespace moe::pretrained {
namespace {

// Lists of the modules that are not quantised make some configs a few MB long.
constexpr int64_t kLargestConfig = 16 << 20;

// transformers' names, and ours.
constexpr std::pair<std::string_view, const char*> kActivations[] = {
    {"silu", "silu"},
    {"swish", "silu"},
    {"gelu_pytorch_tanh", "gelu_tanh"},
    {"gelu_new", "gelu_tanh"},
    {"relu", "relu"},
    {"relu2", "relu2"}};

// Null if `scope` has no such member. A dot in `path` goes one level down.
const Json::Value* Member(const Json::Value& scope, std::string_view path) {
  const Json::Value* value = &scope;
  for (const std::string_view key : absl::StrSplit(path, '.')) {
    if (value == nullptr || !value->isObject()) return nullptr;
    value = value->find(key.data(), key.data() + key.size());
  }
  return value;
}

const Json::Value& MemberOrNull(const Json::Value& scope,
                                std::string_view path) {
  const Json::Value* value = Member(scope, path);
  return value == nullptr ? Json::Value::nullSingleton() : *value;
}

// By layer. The numbers may be padded with zeros.
std::map<int64_t, Json::Value> OverridesOf(const Json::Value& text) {
  std::map<int64_t, Json::Value> overrides;
  const Json::Value& all = text["per_layer_config"];
  for (auto entry = all.begin(); entry != all.end(); ++entry) {
    int64_t index = 0;
    if (absl::SimpleAtoi(entry.name(), &index))
      overrides.emplace(index, *entry);
  }
  return overrides;
}

// The same for 2 and 2.0, and for text with no quotes.
std::string Plain(const Json::Value& value) {
  if (value.isInt64()) return absl::StrCat(value.asInt64());
  return value.isString() ? value.asString() : ToJsonText(value);
}

absl::StatusOr<Json::Value> OurActivation(const std::string& name) {
  std::vector<std::string> valid;
  for (const auto& [theirs, ours] : kActivations) {
    if (valid.emplace_back(theirs) == name) return Json::Value(ours);
  }
  return Invalid(UnknownName("activation", name, valid));
}

bool MeansNoLimit(std::string_view option, double value) {
  return (absl::EndsWith(option, "_limit") || option == "logit_cap") &&
         (value == 0 || (std::isinf(value) && value > 0));
}

}  // namespace

absl::StatusOr<ModelConfig> ModelConfig::Read(
    const std::filesystem::path& path) {
  MOE_RETURN_IF_ERROR(RefuseLfsPointer(path));
  ModelConfig config;
  config.path_ = path.string();
  MOE_ASSIGN_OR_RETURN(config.json_, ReadJsonFile(path, kLargestConfig));
  MOE_RETURN_IF_ERROR(Within(config.path_, config.ChooseFamily()));
  config.overrides_ = OverridesOf(config.text());
  return config;
}

// The text model decides, whatever is wrapped around it.
absl::Status ModelConfig::ChooseFamily() {
  if (!json_.isObject()) return Invalid("not a JSON object");
  const Json::Value& top = json_;
  const Json::Value& classes = top["architectures"];
  const Json::Value implied =
      classes.isArray() ? FamilyOfArchitecture(classes[0]) : "";
  std::string given;
  for (const Json::Value& type :
       {text()["model_type"], top.get("model_type", implied)}) {
    if (!type.isString() || type == "") continue;
    given = type.asString();
    family_ = absl::StripSuffix(given, "_text");
    row_ = FindFamily(family_);
    if (row_.isNull()) continue;
    if (!row_.isMember("refuse")) return absl::OkStatus();
    return absl::UnimplementedError(
        absl::StrCat("the family ", family_,
                     " is not supported: ", row_["refuse"].asString()));
  }
  if (given.empty()) {
    return Invalid("has no model_type, so it is not a Hugging Face config");
  }
  return Invalid(UnknownName("model_type", given, FamilyNames()));
}

const Json::Value& ModelConfig::text() const {
  for (const char* path : {"text_config", "thinker_config.text_config"}) {
    const Json::Value& inner = MemberOrNull(json_, path);
    if (inner.isObject()) return inner;
  }
  return json_;
}

const Json::Value& ModelConfig::quantization() const {
  // MLX's, which may leave the original model's quantization_config beside it.
  if (Member(json_, "quantization.bits") != nullptr)
    return json_["quantization"];
  const Json::Value& outer = json_["quantization_config"];
  return outer.isNull() ? text()["quantization_config"] : outer;
}

absl::StatusOr<ModelConfig::Entry> ModelConfig::Find(std::string_view key,
                                                     int64_t layer) const {
  Entry found{std::string(key)};
  const auto own = overrides_.find(layer);
  for (const Json::Value* scope :
       {own == overrides_.end() ? &Json::Value::nullSingleton() : &own->second,
        &text(), &MemberOrNull(text(), "ffn_config")}) {
    for (const std::string& spelling : SpellingsOf(key)) {
      const Json::Value* value = Member(*scope, spelling);
      if (value == nullptr ||
          (!value->isNull() && *value == row_["leftovers"][spelling])) {
        continue;
      }
      if (value->isArray()) {
        if (!value->empty() && std::cmp_greater_equal(layer, value->size())) {
          return Refuse({spelling, *value, true},
                        absl::StrCat("have a value for layer ", layer));
        }
        value = &(*value)[static_cast<Json::ArrayIndex>(layer)];
      }
      const Entry entry{spelling, *value, true};
      if (found.value.isNull()) {
        found = entry;
      } else if (!entry.value.isNull() &&
                 Plain(entry.value) != Plain(found.value)) {
        return Refuse(entry, absl::StrCat("agree with ", found.key,
                                          ", which is ", Excerpt(found.value)));
      }
    }
    if (found.given) break;
  }
  return found;
}

// As in Python, null is false, or no number; it is never a name or a K.
absl::StatusOr<ModelConfig::Entry> ModelConfig::FindOrDefault(
    const std::string& key, int64_t layer) const {
  MOE_ASSIGN_OR_RETURN(Entry entry, Find(key, layer));
  const Json::Value& fallback = row_["defaults"][key];
  if (!entry.value.isNull()) return entry;
  if (!entry.given || fallback.isString() || key == "num_experts_per_tok") {
    entry.value = fallback;
  } else if (fallback.isBool()) {
    entry.value = false;
  }
  return entry;
}

absl::StatusOr<std::optional<int64_t>> ModelConfig::Count(std::string_view key,
                                                          int64_t layer) const {
  MOE_ASSIGN_OR_RETURN(const Entry entry, Find(key, layer));
  if (entry.value.isNull()) return std::nullopt;
  if (!entry.value.isUInt() || entry.value.asUInt() > kMostExperts) {
    return Refuse(entry,
                  absl::StrCat("be an integer from 0 to ", kMostExperts));
  }
  return entry.value.asInt64();
}

absl::Status ModelConfig::Choose(const std::string& key, int64_t layer,
                                 Json::Value& row) const {
  MOE_ASSIGN_OR_RETURN(const Entry entry, FindOrDefault(key, layer));
  if (entry.value.isNull()) return absl::OkStatus();
  const Json::Value& valid = row_["choices"][key];
  const std::string value = Plain(entry.value);
  if (!valid.isMember(value)) {
    return Invalid(path_, ": ", entry.key, " of ", family_, ": ",
                   UnknownName("value", value, valid.getMemberNames()));
  }
  Amend(row, valid[value]);
  return absl::OkStatus();
}

absl::Status ModelConfig::CheckAssumption(const std::string& key,
                                          int64_t layer) const {
  if (row_["defaults"].isMember(key)) return absl::OkStatus();
  MOE_ASSIGN_OR_RETURN(const Entry entry, Find(key, layer));
  const Json::Value& assumed = row_["assumes"][key];
  if (entry.value.isNull() || Plain(entry.value) == Plain(assumed))
    return absl::OkStatus();
  return Refuse(entry, absl::StrCat("be ", Excerpt(assumed), " in a ", family_,
                                    " model, or be left out"));
}

absl::StatusOr<Json::Value> ModelConfig::Fill(const std::string& option,
                                              const std::string& hole,
                                              int64_t layer) const {
  const std::string key = hole.substr(1);
  MOE_ASSIGN_OR_RETURN(const Entry entry, FindOrDefault(key, layer));
  const Json::Value& value = entry.value;
  if (hole.front() == '?') return Json::Value(!value.isNull());
  if (option == "activation") {
    absl::StatusOr<Json::Value> ours = OurActivation(Plain(value));
    MOE_RETURN_IF_ERROR(
        Within(absl::StrCat(path_, ": ", entry.key), ours.status()));
    return ours;
  }
  if (row_["defaults"][key].isBool()) {
    if (!value.isBool()) return Refuse(entry, "be true or false");
    return value;
  }
  if ((option == "top_k" || (option == "capacity" && !value.isNull())) &&
      (!value.isUInt() || value.asUInt() == 0)) {
    return Refuse(entry, "be a positive integer");
  }
  if (value.isNull()) return value;
  if (value.isNumeric() && MeansNoLimit(option, value.asDouble())) {
    return Json::Value();
  }
  if (!value.isNumeric() || !std::isfinite(value.asDouble()) ||
      value.asDouble() < 0) {
    return Refuse(entry, "be a finite number of at least 0");
  }
  return value;
}

absl::StatusOr<Json::Value> ModelConfig::RowFor(int64_t layer) const {
  Json::Value row = row_;
  for (const std::string& key : row_["assumes"].getMemberNames()) {
    MOE_RETURN_IF_ERROR(CheckAssumption(key, layer));
  }
  for (const std::string& key : row_["choices"].getMemberNames()) {
    MOE_RETURN_IF_ERROR(Choose(key, layer, row));
  }
  for (const char* section : {"router", "experts", "routed", "shared"}) {
    Json::Value filled = Json::objectValue;
    for (const std::string& option : row[section].getMemberNames()) {
      Json::Value value = row[section][option];
      const std::string text = Plain(value);
      if (text.front() == '$' || text.front() == '?') {
        MOE_ASSIGN_OR_RETURN(value, Fill(option, text, layer));
      }
      if (!value.isNull()) filled[option] = value;
    }
    row[section] = filled;
  }
  return row;
}

absl::Status ModelConfig::Refuse(const Entry& entry,
                                 std::string_view must) const {
  return Invalid(path_, ": ", entry.key, " is ",
                 entry.value.isNull() ? "not set" : Excerpt(entry.value),
                 ", but must ", must);
}

}  // namespace moe::pretrained
