// Reads one section of a config. Reading an option also declares it: that is
// how unknown keys are found and how `moe list` learns a plugin's options.
//
// Readers do not fail. They return the default and remember the first error,
// which Finish() reports, so a plugin's constructor needs no error handling.
// A null value counts as absent.

#ifndef MOE_CONFIG_OPTIONS_H_
#define MOE_CONFIG_OPTIONS_H_

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "json/value.h"

namespace moe {

struct OptionInfo {
  std::string key;
  Json::Value fallback;  // Null if the option is required.
  std::string help;
};

// Inclusive.
template <typename T>
struct Bounds {
  T min = std::numeric_limits<T>::lowest();
  T max = std::numeric_limits<T>::max();
};

class Options {
 public:
  // `path` names the section in messages, such as "router".
  Options(std::string path, Json::Value section);

  // With no `fallback` the option is required.
  int64_t Int(std::string_view key, std::optional<int64_t> fallback,
              std::string_view help, Bounds<int64_t> range = {});
  float Float(std::string_view key, double fallback, std::string_view help,
              Bounds<float> range = {});
  bool Bool(std::string_view key, bool fallback, std::string_view help);
  std::string String(std::string_view key, std::string_view fallback,
                     std::string_view help);
  // The index of one of `names`.
  size_t Index(std::string_view key, std::span<const std::string> names,
               size_t fallback, std::string_view help);
  // A value of any type, such as a nested section; null if absent.
  Json::Value Any(std::string_view key, std::string_view help);

  // The value paired with the given name. The first pair is the default.
  template <typename T>
  T Choice(std::string_view key,
           std::initializer_list<std::pair<const char*, T>> choices,
           std::string_view help) {
    std::vector<std::string> names;
    for (const auto& choice : choices) names.emplace_back(choice.first);
    return choices.begin()[Index(key, names, 0, help)].second;
  }

  // Records that the value of `key` is wrong, as in "must divide 12".
  void Refuse(std::string_view key, std::string_view reason);

  // Declares a key that was read elsewhere, so that messages can suggest it.
  void Mention(std::string_view key) { mentioned_.emplace_back(key); }

  // The members that nothing has read so far.
  Json::Value Unread() const;

  const std::vector<OptionInfo>& declared() const { return declared_; }

  // The first wrong or missing value.
  const absl::Status& status() const { return status_; }

  // A key that nothing read, or else status().
  absl::Status Finish() const;

 private:
  const Json::Value& Read(std::string_view key, Json::Value fallback,
                          std::string_view help);
  const Json::Value& Find(std::string_view key) const;
  std::string PathOf(std::string_view key) const;

  std::string path_;
  Json::Value section_;
  std::vector<OptionInfo> declared_;
  std::vector<std::string> mentioned_;
  absl::Status status_;
};

}  // namespace moe

#endif  // MOE_CONFIG_OPTIONS_H_
