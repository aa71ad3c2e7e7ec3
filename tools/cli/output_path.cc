#include "tools/cli/output_path.h"

#include <filesystem>
#include <string>
#include <system_error>
#include <vector>

#include "absl/strings/str_cat.h"
#include "moe/base/status.h"
#include "moe/io/output_file.h"
#include "moe/pretrained/open_model.h"
#include "moe/training/checkpoint.h"
#include "tools/cli/parser.h"

namespace moe::cli {
namespace {

namespace fs = std::filesystem;

absl::Status RefuseReplacing(const std::string& output, const fs::path& input) {
  std::error_code ignored;
  if (!fs::is_regular_file(output, ignored) ||
      !fs::equivalent(output, input, ignored)) {
    return absl::OkStatus();
  }
  return UsageError(absl::StrCat("writing ", output, " would replace ",
                                 input.string(), ", which is an input"));
}

// A new model.safetensors, for one, would hide the shards beside it.
absl::Status RefuseChanging(const std::string& output,
                            const std::string& model) {
  std::error_code ignored;
  const fs::path target = fs::absolute(output, ignored);
  for (const fs::path& file : FilesOfModel(model)) {
    MOE_RETURN_IF_ERROR(RefuseReplacing(output, file));
    if (file.filename() == target.filename() &&
        fs::equivalent(file.parent_path(), target.parent_path(), ignored)) {
      return UsageError(absl::StrCat(output, " would be taken for a part of ",
                                     model, "; choose another name"));
    }
  }
  return absl::OkStatus();
}

absl::Status RefuseLosing(const std::string& output, Content content) {
  std::error_code ignored;
  if (!fs::is_regular_file(output, ignored)) return absl::OkStatus();
  if (CheckpointReader::Open(output).ok()) {
    return UsageError(absl::StrCat(
        output,
        " is a training checkpoint, which would be lost; choose another name, "
        "delete it, or go on with: moe train --resume ",
        output));
  }
  const absl::StatusOr<SafetensorsReader> old = SafetensorsReader::Open(output);
  if (!old.ok() ||
      (content == Content::kLayers && LayerFile::Recognizes(*old)) ||
      (content == Content::kResults && old->Find("topk_ids") != nullptr &&
       old->Find("input") == nullptr)) {
    return absl::OkStatus();
  }
  return UsageError(absl::StrCat(output,
                                 " holds other tensors, which would be lost; "
                                 "choose another name, or delete it"));
}

}  // namespace

absl::Status CheckOutputPath(const std::string& output, Content content,
                             const std::vector<std::string>& inputs,
                             const std::string& model) {
  if (output.empty()) return absl::OkStatus();
  for (const std::string& input : inputs)
    MOE_RETURN_IF_ERROR(RefuseReplacing(output, input));
  if (!model.empty()) MOE_RETURN_IF_ERROR(RefuseChanging(output, model));
  MOE_RETURN_IF_ERROR(RefuseLosing(output, content));
  return CheckWritable(output);
}

}  // namespace moe::cli
