// moekit's own file: safetensors that holds the config, parameters and buffers
// of one or more layers, exactly as they are stored in memory, and anything
// else that the caller adds. docs/files.md gives the layout.
//
//   SafetensorsWriter writer;
//   AddLayer(writer, context, 0, StoredLayer::Of(layer));
//   writer.Add("mine", {n}, values);
//   MOE_RETURN_IF_ERROR(writer.Write(path));
//
//   MOE_ASSIGN_OR_RETURN(const LayerFile file, LayerFile::Open(path));
//   MOE_ASSIGN_OR_RETURN(const StoredLayer stored, file.Layer(0));
//   MOE_ASSIGN_OR_RETURN(MoELayer layer, stored.Load());
//   ... file.reader().Get("mine") ...

#ifndef MOE_IO_LAYER_FILE_H_
#define MOE_IO_LAYER_FILE_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/base/context.h"
#include "moe/io/gathering_writer.h"
#include "moe/io/safetensors_reader.h"
#include "moe/io/safetensors_writer.h"
#include "moe/io/stored_layer.h"

namespace moe {

// Files of this version and of all earlier ones open.
inline constexpr int64_t kLayerFileVersion = 2;
inline constexpr char kFormatVersionKey[] = "moekit.format_version";

// Refuses other safetensors files, and those of a newer version.
absl::StatusOr<int64_t> FormatVersionOf(const SafetensorsReader& reader);

// One parameter as the tensor `name`, and the way back.
void AddParameter(SafetensorsWriter& writer, Context& context,
                  const std::string& name, const StoredParameter& parameter);
absl::StatusOr<StoredParameter> LocateParameter(const SafetensorsReader& reader,
                                                const std::string& name,
                                                const ParameterSpec& spec);

// Declares a layer, under tensor names and metadata keys that start with
// "layers.<index>.", which the caller's own must not. writer.Write() reads it
// on the threads of `context`. The config's backend section describes a machine
// rather than the layer, and is left out.
//
// Write() then refuses to replace a file that holds more: other layers, the
// state of training, or a published model's tensors.
void AddLayer(SafetensorsWriter& writer, Context& context, int64_t index,
              const StoredLayer& layer);

// The same for a layer that may be divided among ranks.
void AddLayer(GatheringWriter& writer, Context& context, int64_t index,
              const StoredLayer& layer);

// A file of that one layer, as layer 0. Ranks call it together, and write the
// file that one process would.
absl::Status SaveLayer(Context& context, const MoELayer& layer,
                       const std::filesystem::path& path);
// The same on threads of its own.
absl::Status SaveLayer(const MoELayer& layer,
                       const std::filesystem::path& path);

class LayerFile final : public StoredModel {
 public:
  // Refuses other safetensors files, and those of a newer version.
  static absl::StatusOr<LayerFile> Open(const std::filesystem::path& path);
  // Whether the file claims to be one of these, of whatever version.
  static bool Recognizes(const SafetensorsReader& reader);

  std::string Description() const override;
  std::vector<int64_t> Layers() const override { return layers_; }

  // For the caller's own tensors and metadata.
  const SafetensorsReader& reader() const { return reader_; }

 private:
  explicit LayerFile(SafetensorsReader reader) : reader_(std::move(reader)) {}

  absl::StatusOr<StoredLayer> Describe(int64_t index) const override;

  SafetensorsReader reader_;
  int64_t version_ = 0;
  std::vector<int64_t> layers_;
};

}  // namespace moe

#endif  // MOE_IO_LAYER_FILE_H_
