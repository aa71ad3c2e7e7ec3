#include "moe/config/options.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "moe/base/names.h"
#include "moe/base/status.h"
#include "moe/config/json.h"

namespace moe {
namespace {

template <typename T>
std::string MustBe(std::string_view kind, Bounds<T> range) {
  const Bounds<T> whole;
  if (range.max != whole.max && range.min == whole.min)
    return absl::StrCat("must be ", kind, " of at most ", range.max);
  if (range.max != whole.max) {
    return absl::StrCat("must be ", kind, " from ", range.min, " to ",
                        range.max);
  }
  if (range.min == whole.min) return absl::StrCat("must be ", kind);
  return absl::StrCat("must be ", kind, " of at least ", range.min);
}

}  // namespace

Options::Options(std::string path, Json::Value section)
    : path_(std::move(path)), section_(std::move(section)) {
  if (!section_.isObject() && !section_.isNull()) {
    status_ = Invalid(path_.empty() ? "the config" : path_, " is ",
                      Excerpt(section_), ", but must be an object");
  }
  if (!section_.isObject()) section_ = Json::objectValue;
}

int64_t Options::Int(std::string_view key, std::optional<int64_t> fallback,
                     std::string_view help, Bounds<int64_t> range) {
  const Json::Value& value =
      Read(key, fallback ? Json::Value(*fallback) : Json::Value(), help);
  if (value.isInt64() && value.asInt64() >= range.min &&
      value.asInt64() <= range.max) {
    return value.asInt64();
  }
  if (!value.isNull() || !fallback) Refuse(key, MustBe("an integer", range));
  return fallback.value_or(range.min);
}

float Options::Float(std::string_view key, double fallback,
                     std::string_view help, Bounds<float> range) {
  const Json::Value& value = Read(key, fallback, help);
  if (value.isNumeric() && value.asFloat() >= range.min &&
      value.asFloat() <= range.max) {
    return value.asFloat();
  }
  if (!value.isNull()) Refuse(key, MustBe("a finite number", range));
  return static_cast<float>(fallback);
}

bool Options::Bool(std::string_view key, bool fallback, std::string_view help) {
  const Json::Value& value = Read(key, fallback, help);
  if (value.isBool()) return value.asBool();
  if (!value.isNull()) Refuse(key, "must be true or false");
  return fallback;
}

std::string Options::String(std::string_view key, std::string_view fallback,
                            std::string_view help) {
  const Json::Value& value = Read(key, std::string(fallback), help);
  if (value.isString()) return value.asString();
  if (!value.isNull()) Refuse(key, "must be a string");
  return std::string(fallback);
}

size_t Options::Index(std::string_view key, std::span<const std::string> names,
                      size_t fallback, std::string_view help) {
  const std::string name =
      String(key, names[fallback],
             absl::StrCat(help, ": ", absl::StrJoin(names, ", ")));
  const auto found = std::ranges::find(names, name);
  if (found != names.end()) return found - names.begin();
  status_.Update(Invalid(PathOf(key), ": ", UnknownName("value", name, names)));
  return fallback;
}

Json::Value Options::Any(std::string_view key, std::string_view help) {
  return Read(key, Json::objectValue, help);
}

void Options::Refuse(std::string_view key, std::string_view reason) {
  const Json::Value& value = Find(key);
  status_.Update(Invalid(PathOf(key), " is ",
                         value.isNull() ? "not set" : Excerpt(value), ", but ",
                         reason));
}

Json::Value Options::Unread() const {
  Json::Value unread = section_;
  for (const OptionInfo& option : declared_) unread.removeMember(option.key);
  return unread;
}

absl::Status Options::Finish() const {
  const std::vector<std::string> unknown = Unread().getMemberNames();
  if (unknown.empty()) return status_;
  std::vector<std::string> valid = mentioned_;
  for (const OptionInfo& option : declared_) valid.push_back(option.key);
  return Invalid(path_, path_.empty() ? "" : ": ",
                 UnknownName("key", unknown.front(), valid));
}

const Json::Value& Options::Read(std::string_view key, Json::Value fallback,
                                 std::string_view help) {
  declared_.push_back(
      {std::string(key), std::move(fallback), std::string(help)});
  return Find(key);
}

const Json::Value& Options::Find(std::string_view key) const {
  return section_[std::string(key)];
}

std::string Options::PathOf(std::string_view key) const {
  return absl::StrCat(path_, path_.empty() ? "" : ".", key);
}

}  // namespace moe
