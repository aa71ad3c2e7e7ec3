// moe list: the plugins and their options. A plugin declares an option by
// reading it, so each is constructed for a small layer that gets no weights.

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "moe/config/json.h"
#include "moe/layer/layer.h"
#include "moe/plugin/expert.h"
#include "moe/pretrained/families.h"
#include "tools/cli/command.h"
#include "tools/cli/text.h"

namespace moe::cli {
namespace {

constexpr int64_t kWidth = 32;
constexpr int64_t kExperts = 8;
constexpr int64_t kTopK = 2;

void PrintOptions(std::span<const OptionInfo> options) {
  for (const OptionInfo& option : options) {
    const std::string fallback =
        option.fallback.isNull() ? "required"
                                 : "default: " + ToJsonText(option.fallback);
    absl::PrintF(
        "%s", Definition("  " + option.key,
                         absl::StrCat(option.help, " (", fallback, ")"), 26));
  }
}

// `create` constructs a plugin from its factory and its options.
template <typename Interface, typename Create>
absl::Status PrintPlugins(std::string_view title, const Create& create) {
  absl::PrintF("%s\n", title);
  for (const std::string& name : Registry<Interface>::Global().Names()) {
    MOE_ASSIGN_OR_RETURN(const auto entry,
                         Registry<Interface>::Global().Find(name));
    Options options(name, {});
    create(entry.create, options);
    absl::PrintF("%s", Definition(name, entry.summary, 26));
    PrintOptions(options.declared());
  }
  return absl::OkStatus();
}

void PrintCommonRouterOptions(const Backend& backend) {
  absl::PrintF("%s",
               Definition("any router",
                          "also takes these; it may have other defaults", 26));
  PrintOptions(MoELayer::CommonRouterOptions(backend));
}

absl::Status List(Operands /*operands*/) {
  std::unique_ptr<Backend> backend;
  MOE_RETURN_IF_ERROR(
      PrintPlugins<Backend>("Backends", [&](auto create, Options& options) {
        Backend::Setup setup{options};
        backend = create(setup);
      }));
  MOE_RETURN_IF_ERROR(
      PrintPlugins<Router>("\nRouters", [](auto create, Options& options) {
        ParameterSet parameters;
        Router::Setup setup{kExperts, kTopK, options, parameters};
        create(setup);
      }));
  PrintCommonRouterOptions(*backend);
  MOE_RETURN_IF_ERROR(
      PrintPlugins<Expert>("\nExperts", [&](auto create, Options& options) {
        ParameterSet parameters;
        Expert::Setup setup{"experts", kExperts, kWidth,   kWidth,    {},
                            true,      options,  *backend, parameters};
        create(setup);
      }));
  absl::PrintF("\nWeight formats\n%s\nModel families\n%s",
               Paragraph(absl::StrJoin(Format::Names(), ", ")),
               Paragraph(absl::StrJoin(pretrained::FamilyNames(), ", ")));
  return absl::OkStatus();
}

MOE_REGISTER_COMMAND({
    .name = "list",
    .summary =
        "lists the plugins with their options, the formats and the families",
    .bind = [](Parser& /*parser*/) { return Action(List); },
});

}  // namespace
}  // namespace moe::cli
