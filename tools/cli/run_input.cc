#include "tools/cli/run_input.h"

#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "moe/base/memory.h"
#include "moe/base/random.h"
#include "moe/base/status.h"
#include "moe/io/safetensors_reader.h"
#include "moe/simd/rows.h"

namespace moe::cli {
namespace {

absl::StatusOr<std::vector<float>> ReadActivations(const StoredTensor& tensor,
                                                   const Shape& shape) {
  MOE_RETURN_IF_ERROR(tensor.ExpectShape(shape));
  if (!IsFloat(tensor.type)) {
    return tensor.Error(
        absl::StrCat("is ", NameOf(tensor.type), ", but must hold floats"));
  }
  return tensor.Floats();
}

// A tokenizer gives one sequence as [1, T].
absl::Status ExpectOneEach(const StoredTensor& tensor, int64_t tokens) {
  return tensor.shape == Shape{1, tokens} ? absl::OkStatus()
                                          : tensor.ExpectShape({tokens});
}

absl::StatusOr<std::vector<int32_t>> ReadIds(const StoredTensor& tensor,
                                             int64_t tokens) {
  MOE_RETURN_IF_ERROR(ExpectOneEach(tensor, tokens));
  MOE_ASSIGN_OR_RETURN(const std::vector<int64_t> ids, tensor.Integers());
  for (const int64_t id : ids) {
    if (!std::in_range<int32_t>(id)) {
      return tensor.Error(
          absl::StrCat("holds ", id, ", which is not a token's id"));
    }
  }
  return std::vector<int32_t>(ids.begin(), ids.end());
}

// Other values would be an additive mask, in which 0 means the opposite.
absl::StatusOr<std::vector<uint8_t>> ReadMask(const StoredTensor& tensor,
                                              int64_t tokens) {
  MOE_RETURN_IF_ERROR(ExpectOneEach(tensor, tokens));
  MOE_ASSIGN_OR_RETURN(const std::vector<float> values, tensor.Floats());
  for (const float value : values) {
    if (value != 0 && value != 1) {
      return tensor.Error(absl::StrCat(
          "holds ", value, ", but must hold 1 for a token and 0 for padding"));
    }
  }
  if (IsFloat(tensor.type) && tokens > 0 && std::ranges::max(values) == 0) {
    return tensor.Error(
        "holds floats that are all 0, as an additive mask may; give 1 for a "
        "token, or use integers");
  }
  return std::vector<uint8_t>(values.begin(), values.end());
}

}  // namespace

absl::StatusOr<RunInput> RunInput::FromFile(const std::string& path,
                                            int64_t d_model) {
  MOE_ASSIGN_OR_RETURN(const SafetensorsReader file,
                       SafetensorsReader::Open(path));
  MOE_ASSIGN_OR_RETURN(const StoredTensor x, file.Get("input"));
  if (x.shape.size() != 2 || x.shape[1] != d_model) {
    return x.Error(absl::StrCat("has shape ", ShapeText(x.shape),
                                ", but the layer takes [tokens, ", d_model,
                                "]"));
  }
  const double arrays = file.Find("grad_output") == nullptr ? 2 : 4;
  MOE_RETURN_IF_ERROR(
      Within(path, CheckMemory("the batch, with its results,",
                               arrays * sizeof(float) * x.size())));
  RunInput input{x.shape[0], d_model};
  MOE_ASSIGN_OR_RETURN(input.x, ReadActivations(x, x.shape));
  if (const StoredTensor* gradient = file.Find("grad_output")) {
    MOE_ASSIGN_OR_RETURN(input.grad_output,
                         ReadActivations(*gradient, x.shape));
  }
  if (const StoredTensor* ids = file.Find("input_ids")) {
    MOE_ASSIGN_OR_RETURN(input.token_ids, ReadIds(*ids, input.tokens));
  }
  if (const StoredTensor* mask = file.Find("mask")) {
    MOE_ASSIGN_OR_RETURN(input.mask, ReadMask(*mask, input.tokens));
  }
  return input;
}

RunInput RunInput::Seeded(const LayerConfig& config, int64_t tokens) {
  const RandomKey key = RandomKey(config.seed).Split("input");
  RunInput input{tokens, config.d_model,
                 std::vector<float>(tokens * config.d_model)};
  FillRandom(key, 0, 1, input.x);
  const Json::Value& table = config.router.options["vocab_size"];
  const uint32_t vocabulary =
      table.isUInt() && table.asUInt() > 0 ? table.asUInt() : 1 << 16;
  for (int64_t t = 0; t < tokens; ++t) {
    input.token_ids.push_back(
        static_cast<int32_t>(key.Split("ids").Bits(t) % vocabulary));
  }
  return input;
}

Batch RunInput::AsBatch() const {
  return {
      .x = {x.data(), tokens, d_model}, .mask = mask, .token_ids = token_ids};
}

}  // namespace moe::cli
