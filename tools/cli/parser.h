// Reads a command line into variables, with CLI11. Only parser.cc includes that
// library, which is slow to compile.

#ifndef TOOLS_CLI_PARSER_H_
#define TOOLS_CLI_PARSER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace moe::cli {

// Marks an error as a mistake in the command line.
absl::Status UsageError(std::string_view message);
bool IsUsageError(const absl::Status& status);

// A usage error, unless the flag's value is from `least` to `most`.
template <typename T>
absl::Status CheckRange(std::string_view flag, T value,
                        std::type_identity_t<T> least,
                        std::type_identity_t<T> most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return UsageError(absl::StrCat(flag, " is ", value, ", but must be from ",
                                 least, " to ", most));
}

class Parser {
 public:
  // A flag that is given twice keeps its last value. A list grows instead, and
  // its items may be joined by commas.
  using Variable =
      std::variant<std::string*, std::optional<int64_t>*,
                   std::optional<double>*, std::vector<std::string>*>;

  // Both are for Help().
  Parser(const std::string& usage, const std::string& description);
  ~Parser();

  // `name` is such as "--save-every"; users may also write --save_every.
  // `value` stands for the value in help, as in "FILE".
  void Add(const std::string& name, Variable variable, const std::string& value,
           const std::string& help);
  void AddSwitch(const std::string& name, bool* variable,
                 const std::string& help);
  // Leaves all the arguments from the first operand on as operands.
  void StopAtOperand();

  // Sets the variables, and returns the operands, or nothing if the user asked
  // for help. Errors are usage errors.
  absl::StatusOr<std::optional<std::vector<std::string>>> Parse(
      std::span<const std::string> arguments);

  std::string Help() const;

 private:
  std::unique_ptr<CLI::App> app_;
  std::vector<std::string> names_ = {"--help"};
};

}  // namespace moe::cli

#endif  // TOOLS_CLI_PARSER_H_
