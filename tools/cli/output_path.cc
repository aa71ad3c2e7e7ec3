#include "tools/cli/output_path.h"

#include <filesystem>
#include <string>
#include <system_error>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/strings/str_cat.h"
#include "moe/base/status.h"
#include "moe/io/output_file.h"
#include "moe/pretrained/open_model.h"
#include "moe/training/checkpoint.h"
#include "tools/cli/command.h"
#include "tools/cli/common_flags.h"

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

}  // namespace

absl::Status CheckOutputPath(const std::string& output,
                             const std::vector<std::string>& inputs) {
  if (output.empty()) return absl::OkStatus();
  for (const std::string& input : inputs)
    MOE_RETURN_IF_ERROR(RefuseReplacing(output, input));
  if (const std::string model = absl::GetFlag(FLAGS_model); !model.empty())
    MOE_RETURN_IF_ERROR(RefuseChanging(output, model));
  std::error_code ignored;
  if (fs::is_regular_file(output, ignored) &&
      CheckpointReader::Open(output).ok()) {
    return UsageError(absl::StrCat(
        output,
        " is a training checkpoint, which would be lost; choose another name, "
        "delete it, or go on with: moe train --resume ",
        output));
  }
  return CheckWritable(output);
}

}  // namespace moe::cli
