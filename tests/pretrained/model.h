// A golden case in memory, to be changed and then saved as a folder.

#ifndef TESTS_PRETRAINED_MODEL_H_
#define TESTS_PRETRAINED_MODEL_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "moe/base/status.h"
#include "moe/config/json.h"
#include "moe/pretrained/open_model.h"
#include "tests/io/files.h"
#include "tests/kit/matchers.h"

namespace moe {

namespace fs = std::filesystem;
using files::RawTensor;
using files::RawTensors;

inline fs::path CasePath(const std::string& name) {
  return "tests/pretrained/cases/" + name;
}

inline absl::StatusOr<MoELayer> Load(const fs::path& path, int64_t index = 1) {
  MOE_ASSIGN_OR_RETURN(const auto model, OpenModel(path));
  MOE_ASSIGN_OR_RETURN(const StoredLayer stored, model->Layer(index));
  return stored.Load();
}

// Differs if the config or any value does.
inline std::string Fingerprint(const absl::StatusOr<MoELayer>& layer) {
  if (!layer.ok()) return layer.status().ToString();
  std::string values;
  for (int64_t i = 0; i < layer->parameters().size(); ++i) {
    values += RawTensor::Floats({}, layer->parameters()[i].ToFloats()).bytes;
  }
  return absl::StrCat(ToJsonText(layer->config().ToJson()),
                      std::hash<std::string>()(values));
}

struct Model {
  explicit Model(const std::string& name)
      : original(CasePath(name)),
        config(ReadJsonFile(original / "config.json").value()),
        tensors(files::ReadTensors(original / "model.safetensors")) {}

  fs::path Save() const {
    fs::path folder = files::NewFolder();
    files::Write(folder / "config.json", ToJsonText(config));
    files::WriteTensors(folder / "model.safetensors", tensors);
    return folder;
  }

  // A shard "model-<layer>.safetensors" for each of layers 1 and 2.
  fs::path SaveSharded() {
    config["num_hidden_layers"] = 3;
    fs::path folder = Save();
    fs::remove(folder / "model.safetensors");
    Json::Value index;
    for (const std::string layer : {"1", "2"}) {
      const RawTensors shard = Renamed("layers.1", "layers." + layer);
      const std::string file = "model-" + layer + ".safetensors";
      files::WriteTensors(folder / file, shard);
      for (const auto& [name, tensor] : shard) index["weight_map"][name] = file;
    }
    files::Write(folder / "model.safetensors.index.json", ToJsonText(index));
    return folder;
  }

  RawTensors Renamed(const std::string& from, const std::string& to) const {
    RawTensors renamed;
    for (const auto& [name, tensor] : tensors)
      renamed[absl::StrReplaceAll(name, {{from, to}})] = tensor;
    return renamed;
  }

  void ExpectUnchanged(const fs::path& path, int64_t index = 1) const {
    EXPECT_EQ(Fingerprint(Load(path, index)), Fingerprint(Load(original)));
  }

  fs::path original;
  Json::Value config;
  RawTensors tensors;
};

}  // namespace moe

#endif  // TESTS_PRETRAINED_MODEL_H_
