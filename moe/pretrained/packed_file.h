// The packed weights of a model's folder: one safetensors file, which the
// metadata of the folder's model.safetensors names. docs/files.md gives the
// layout.

#ifndef MOE_PRETRAINED_PACKED_FILE_H_
#define MOE_PRETRAINED_PACKED_FILE_H_

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "moe/io/safetensors_reader.h"
#include "moe/io/safetensors_writer.h"
#include "moe/pretrained/model_weights.h"

namespace moe {

inline constexpr char kPackedFileKey[] = "moekit.packed_file";

// The file that `model` names, which lies beside it. There is none for any file
// of another kind.
absl::StatusOr<std::optional<std::string>> PackedFileOf(
    const SafetensorsReader& model);
absl::StatusOr<std::optional<std::string>> PackedFileOf(
    const std::filesystem::path& model);

// The shape and the format of one of a packed file's tensors.
absl::StatusOr<ParameterSpec> PackedSpec(const SafetensorsReader& file,
                                         const std::string& name);

absl::StatusOr<std::unique_ptr<ModelWeights>> OpenPackedFile(
    const std::filesystem::path& path);

// As AddLayer. `name` is a module's and then "weight", or that of a module of
// experts and then the parameter's last part, such as "down".
void AddPacked(SafetensorsWriter& writer, Context& context,
               const std::string& name, const StoredParameter& parameter);

}  // namespace moe

#endif  // MOE_PRETRAINED_PACKED_FILE_H_
