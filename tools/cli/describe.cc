#include "tools/cli/describe.h"

#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "moe/base/memory.h"
#include "moe/config/json.h"
#include "tools/cli/text.h"

namespace moe::cli {
namespace {

// As "swiglu, count=8, hidden=64".
std::string SectionText(const Json::Value& section, const std::string& type) {
  std::string text = type;
  for (const std::string& key : section.getMemberNames()) {
    const Json::Value& value = section[key];
    if (key == "type") continue;
    absl::StrAppend(&text, ", ", key, "=",
                    value.isString() ? value.asString() : ToJsonText(value));
  }
  return Printable(text);
}

}  // namespace

std::string Field(std::string_view name, std::string_view value) {
  return Definition(name, value, 18);
}

std::string DescribeLayer(const LayerConfig& config,
                          const LayerSummary& summary) {
  const Json::Value json = config.ToJson();
  std::string text =
      Field("d_model", absl::StrCat(config.d_model)) +
      Field("router", SectionText(json["router"], config.router.type)) +
      Field("experts", SectionText(json["experts"], config.experts.type));
  if (config.shared_experts.count > 0) {
    text += Field(
        "shared_experts",
        SectionText(json["shared_experts"],
                    config.shared_experts.type.value_or(config.experts.type)));
  }
  return text + Field("parameters", SizeText(summary));
}

std::string SizeText(const LayerSummary& summary) {
  return absl::StrCat(CountText(summary.total_parameters), " total, ",
                      CountText(summary.active_parameters), " active a token, ",
                      BytesText(summary.bytes));
}

}  // namespace moe::cli
