// The formats by name. Thread-safe.

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "moe/formats/format.h"

namespace moe {
namespace {

constexpr Scalar kScalars[] = {Scalar::kF32, Scalar::kBF16, Scalar::kF16};

struct Entry {
  const FormatDefinition* definition = nullptr;
  // Registration at start-up has nobody to tell, so the first user is told.
  std::string problem;
};

struct Registered {
  static Registered& Global() {
    static auto* const kAll = new Registered;
    return *kAll;
  }

  Entry Find(std::string_view name) {
    const std::lock_guard lock(mutex);
    const auto found = entries.find(name);
    return found == entries.end() ? Entry() : found->second;
  }

  std::mutex mutex;
  std::map<std::string, Entry, std::less<>> entries;
};

std::optional<Format> FloatNamed(std::string_view name) {
  for (const Scalar scalar : kScalars) {
    if (Format::Of(scalar).name() == name) return Format::Of(scalar);
  }
  return std::nullopt;
}

std::string ProblemOf(const FormatDefinition& definition) {
  const BlockGeometry& geometry = definition.geometry;
  const auto must = [](const char* field, int64_t value, const char* rule) {
    return std::string("its ") + field + " is " + std::to_string(value) +
           ", but must " + rule;
  };
  if (definition.decode == nullptr) return "it has no `decode`";
  if (geometry.code_bits < 2 || geometry.code_bits > 8)
    return must("code_bits", geometry.code_bits, "be from 2 to 8");
  if (geometry.block_weights < 0 || geometry.block_weights > kLongestBlock)
    return must("block_weights", geometry.block_weights, "be from 0 to 512");
  const int64_t block = geometry.block_weights == 0
                            ? Format::kScaleGroupMultiple
                            : geometry.block_weights;
  if (geometry.granule < 1 || block % geometry.granule != 0) {
    return must("granule", geometry.granule,
                "divide block_weights, or 8 if that is 0");
  }
  if (geometry.header_words < 0)
    return must("header_words", geometry.header_words, "not be negative");
  if (geometry.weights_per_side_word < 0) {
    return must("weights_per_side_word", geometry.weights_per_side_word,
                "not be negative");
  }
  return "";
}

}  // namespace

bool RegisterFormat(const FormatDefinition& definition) {
  Registered& all = Registered::Global();
  const std::lock_guard lock(all.mutex);
  const auto [position, added] = all.entries.try_emplace(
      std::string(definition.name), Entry{&definition, ProblemOf(definition)});
  if (!added || FloatNamed(definition.name))
    position->second.problem = "it is registered twice";
  return position->second.problem.empty();
}

std::vector<std::string> Format::Names() {
  std::vector<std::string> names;
  for (const Scalar scalar : kScalars) names.emplace_back(Of(scalar).name());
  Registered& all = Registered::Global();
  const std::lock_guard lock(all.mutex);
  for (const auto& [name, entry] : all.entries) names.push_back(name);
  return names;
}

std::optional<Format> Format::FromName(std::string_view name) {
  const Entry entry = Registered::Global().Find(name);
  if (entry.definition == nullptr) return FloatNamed(name);
  if (!entry.problem.empty()) return std::nullopt;
  Format format;
  format.definition_ = entry.definition;
  return format;
}

std::string Format::Problem(std::string_view name) {
  return Registered::Global().Find(name).problem;
}

}  // namespace moe
