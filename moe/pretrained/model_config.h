// A model's config.json, read as its family reads it. Errors name the file.

#ifndef MOE_PRETRAINED_MODEL_CONFIG_H_
#define MOE_PRETRAINED_MODEL_CONFIG_H_

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "json/value.h"

namespace moe::pretrained {

class ModelConfig {
 public:
  // Refuses a family that moekit does not know.
  static absl::StatusOr<ModelConfig> Read(const std::filesystem::path& path);

  // The family's row (see families.h) for a layer: the choices are made, and
  // each "$key" is filled in, or left out if it turns its option off.
  absl::StatusOr<Json::Value> RowFor(int64_t layer) const;

  // A size or a count, under any spelling; none if it is absent or null.
  absl::StatusOr<std::optional<int64_t>> Count(std::string_view key,
                                               int64_t layer) const;

  const std::string& path() const { return path_; }
  const std::string& family() const { return family_; }
  const Json::Value& names() const { return row_["names"]; }
  // Null for a model that is not quantised.
  const Json::Value& quantization() const;

 private:
  struct Entry {
    std::string key;  // As the file spells it.
    Json::Value value;
    bool given = false;
  };

  absl::Status ChooseFamily();
  const Json::Value& text() const;
  absl::StatusOr<Entry> Find(std::string_view key, int64_t layer) const;
  absl::StatusOr<Entry> FindOrDefault(const std::string& key,
                                      int64_t layer) const;
  absl::Status Choose(const std::string& key, int64_t layer,
                      Json::Value& row) const;
  absl::Status CheckAssumption(const std::string& key, int64_t layer) const;
  absl::StatusOr<Json::Value> Fill(const std::string& option,
                                   const std::string& hole,
                                   int64_t layer) const;
  absl::Status Refuse(const Entry& entry, std::string_view must) const;

  std::string path_;
  Json::Value json_;
  std::string family_;
  Json::Value row_;
  std::map<int64_t, Json::Value> overrides_;
};

}  // namespace moe::pretrained

#endif  // MOE_PRETRAINED_MODEL_CONFIG_H_
