#include "tools/cli/parser.h"

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "moe/base/names.h"

namespace moe::cli {
namespace {

constexpr std::string_view kUsagePayload = "moekit/usage";

// CLI11's own conversions would read "010" as 8.
bool Store(const std::string& text, std::optional<int64_t>* number) {
  return absl::SimpleAtoi(text, &number->emplace());
}
bool Store(const std::string& text, std::optional<double>* number) {
  return absl::SimpleAtod(text, &number->emplace());
}
bool Store(const std::string& text, std::string* word) {
  *word = text;
  return true;
}
bool Store(const std::string& text, std::vector<std::string>* list) {
  for (const std::string_view item : absl::StrSplit(text, ','))
    list->emplace_back(item);
  return true;
}

// Calls `add` with the name, and again with its unlisted spelling.
void AddSpellings(const std::string& name, const auto& add) {
  add(name);
  const std::string other =
      name.substr(0, 2) + absl::StrReplaceAll(name.substr(2), {{"-", "_"}});
  if (other != name) add(other)->group("");
}

}  // namespace

absl::Status UsageError(std::string_view message) {
  absl::Status status = absl::InvalidArgumentError(message);
  status.SetPayload(kUsagePayload, {});
  return status;
}

bool IsUsageError(const absl::Status& status) {
  return status.GetPayload(kUsagePayload).has_value();
}

Parser::Parser(const std::string& usage, const std::string& description)
    : app_(std::make_unique<CLI::App>(description)) {
  app_->usage("Usage: " + usage)->allow_extras();
  app_->set_help_flag("-h,--help", "show this text");
  app_->get_formatter()->right_column_width(50);
  app_->get_formatter()->enable_description_formatting(false);
}

Parser::~Parser() = default;

void Parser::Add(const std::string& name, Variable variable,
                 const std::string& value, const std::string& help) {
  const auto store = [=](const std::string& text) {
    if (text.empty() || text.starts_with("--"))
      throw CLI::ValidationError(name + " needs a value");
    if (!std::visit([&](auto* to) { return Store(text, to); }, variable)) {
      throw CLI::ValidationError(
          absl::StrCat(name, " cannot be \"", text, "\"; it is ", help));
    }
  };
  names_.push_back(name);
  AddSpellings(name, [&](const std::string& spelling) {
    return app_->add_option_function<std::string>(spelling, store, help)
        ->trigger_on_parse()
        ->type_name(value);
  });
}

void Parser::AddSwitch(const std::string& name, bool* variable,
                       const std::string& help) {
  names_.push_back(name);
  AddSpellings(name, [&](const std::string& spelling) {
    return app_->add_flag(spelling, *variable, help);
  });
}

void Parser::StopAtOperand() { app_->prefix_command(); }

absl::StatusOr<std::optional<std::vector<std::string>>> Parser::Parse(
    std::span<const std::string> arguments) {
  try {
    app_->parse(std::vector(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::CallForHelp&) {
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    return UsageError(error.what());
  }
  const std::vector<std::string> operands = app_->remaining();
  for (const std::string& operand : operands) {
    if (operand.starts_with('-')) {
      return UsageError(
          UnknownName("flag", operand.substr(0, operand.find('=')), names_));
    }
    if (app_->get_prefix_command()) break;
  }
  return operands;
}

std::string Parser::Help() const { return app_->help(); }

}  // namespace moe::cli
