#include "moe/pretrained/quantization.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "moe/base/status.h"
#include "moe/config/json.h"

namespace moe::pretrained {
namespace {

// Numbers count by their digits, and letters in either case.
std::string Spelling(const Json::Value& value) {
  if (value.isInt()) return absl::StrCat(value.asInt());
  return value.isString() ? absl::AsciiStrToLower(value.asString()) : "";
}

absl::Status CheckAmong(const Json::Value& config, const char* key,
                        const std::vector<std::string>& valid) {
  const Json::Value& value = config[key];
  if (std::ranges::count(valid, Spelling(value), [](const std::string& name) {
        return absl::AsciiStrToLower(name);
      }) > 0) {
    return absl::OkStatus();
  }
  return absl::UnimplementedError(absl::StrCat(
      key, " is ", Excerpt(value),
      ", which is not supported. Supported: ", absl::StrJoin(valid, ", ")));
}

absl::Status CheckAnyAmong(const Json::Value& config, const char* key,
                           const std::vector<std::string>& valid) {
  return config[key].isNull() ? absl::OkStatus()
                              : CheckAmong(config, key, valid);
}

absl::StatusOr<int> ReadBits(const Json::Value& config,
                             const std::vector<std::string>& valid) {
  MOE_RETURN_IF_ERROR(CheckAmong(config, "bits", valid));
  return std::stoi(Spelling(config["bits"]));
}

absl::Status AddTile(std::string_view key, const Json::Value& rows,
                     const Json::Value& cols, Quantization& result) {
  for (const Json::Value* side : {&rows, &cols}) {
    if (!side->isUInt() || side->asUInt() == 0)
      return Invalid(key, ": ", Excerpt(*side), " is not a positive integer");
  }
  result.tiles.push_back({rows.asInt64(), cols.asInt64()});
  return absl::OkStatus();
}

absl::Status AddGroup(const Json::Value& config, Quantization& result) {
  const Json::Value& size = config["group_size"];
  if (!size.isNull() && size != -1)
    return AddTile("group_size", 1, size, result);
  result.tiles.push_back({1, kWhole});
  return absl::OkStatus();
}

// A matrix's shapes tell its mode and its groups.
absl::Status ReadMlx(const Json::Value& config, Quantization& result) {
  const auto bits_of = [](const Json::Value& options) -> absl::StatusOr<int> {
    MOE_RETURN_IF_ERROR(
        CheckAnyAmong(options, "mode", {"affine", "mxfp4", "mxfp8", "nvfp4"}));
    if (options["bits"].isNull()) return options["mode"] == "mxfp8" ? 8 : 4;
    return ReadBits(options, {"2", "3", "4", "5", "6", "8"});
  };
  MOE_ASSIGN_OR_RETURN(result.bits, bits_of(config));
  for (auto entry = config.begin(); entry != config.end(); ++entry) {
    if (!entry->isObject()) continue;
    const absl::StatusOr<int> bits = bits_of(*entry);
    MOE_RETURN_IF_ERROR(Within(entry.name(), bits.status()));
    result.bits_by_module[entry.name()] = *bits;
  }
  return absl::OkStatus();
}

absl::Status ReadAwq(const Json::Value& config, Quantization& result) {
  MOE_RETURN_IF_ERROR(CheckAnyAmong(config, "bits", {"4"}));
  for (const char* key : {"version", "format", "checkpoint_format"})
    MOE_RETURN_IF_ERROR(CheckAnyAmong(config, key, {"gemm"}));
  result.qweights = Quantization::QWeights::kAwq;
  return AddGroup(config, result);
}

absl::Status ReadGptq(const Json::Value& config, Quantization& result) {
  MOE_ASSIGN_OR_RETURN(result.bits, ReadBits(config, {"4", "8"}));
  const char* key =
      config["checkpoint_format"].isNull() ? "format" : "checkpoint_format";
  MOE_RETURN_IF_ERROR(CheckAnyAmong(config, key, {"gptq", "gptq_v2"}));
  for (const char* option : {"is_marlin_format", "rotation"}) {
    if (config[option].isNull() || config[option] == false) continue;
    return absl::UnimplementedError(absl::StrCat(
        option, " is ", Excerpt(config[option]), ", which is not supported"));
  }
  result.qweights = Spelling(config[key]) == "gptq_v2"
                        ? Quantization::QWeights::kGptqV2
                        : Quantization::QWeights::kGptq;
  result.scattered =
      config["desc_act"] == true && config["static_groups"] != true;
  return AddGroup(config, result);
}

// Its FP8 has one scale for a matrix, and NVFP4's tile is fixed.
absl::Status ReadModelOpt(const Json::Value& config, Quantization& result) {
  result.tiles.push_back(kMxTile);
  return CheckAmong(
      config, "quant_algo",
      {"FP8", "MXFP8", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"});
}

absl::Status ReadCompressedTensors(const Json::Value& config,
                                   Quantization& result) {
  MOE_RETURN_IF_ERROR(
      CheckAmong(config, "format",
                 {"pack-quantized", "int-quantized", "float-quantized",
                  "naive-quantized", "mxfp4-pack-quantized", "mxfp8-quantized",
                  "nvfp4-pack-quantized", "mixed-precision"}));
  if (!config["transform_config"].empty())
    return absl::UnimplementedError("transform_config is not supported");
  absl::Status unsupported;
  int supported = 0;
  int asymmetric = 0;
  bool has_int4 = false;
  for (const Json::Value& group : config["config_groups"]) {
    if (!group.isObject() || !group["weights"].isObject()) continue;
    const Json::Value& weights = group["weights"];
    const absl::Status bits = CheckAmong(weights, "num_bits", {"4", "8"});
    unsupported.Update(bits);
    if (!bits.ok()) continue;
    ++supported;
    if (weights["symmetric"] == false) ++asymmetric;
    if (weights["type"] != "float")
      (weights["num_bits"] == 8 ? result.has_int8 : has_int4) = true;
    const Json::Value& block = weights["block_structure"];
    MOE_RETURN_IF_ERROR(
        block.isArray() ? AddTile("block_structure", block[0], block[1], result)
                        : AddGroup(weights, result));
  }
  if (result.has_int8 && !has_int4) result.bits = 8;
  result.asymmetric = supported > 0 && asymmetric == supported;
  // Other groups may be for attention; the tensors' shapes will tell.
  return supported > 0 ? absl::OkStatus() : unsupported;
}

absl::Status ReadMethod(const Json::Value& config, Quantization& result) {
  if (config["quant_method"].isNull()) {
    if (config.isMember("bits")) return ReadMlx(config, result);
    if (config.isMember("quant_algo")) return ReadModelOpt(config, result);
  }
  MOE_RETURN_IF_ERROR(CheckAmong(config, "quant_method",
                                 {"awq", "compressed-tensors", "fp8", "gptq",
                                  "modelopt", "moekit", "mxfp4", "mxfp8"}));
  const std::string method = Spelling(config["quant_method"]);
  if (method == "moekit") return absl::OkStatus();  // Its file says it all.
  if (method == "awq") return ReadAwq(config, result);
  if (method == "gptq") return ReadGptq(config, result);
  if (method == "modelopt") return ReadModelOpt(config, result);
  if (method == "compressed-tensors")
    return ReadCompressedTensors(config, result);
  const Json::Value& block = config["weight_block_size"];
  if (block.isArray() && block.size() == 2)
    return AddTile("weight_block_size", block[0], block[1], result);
  if (!block.isNull()) {
    return Invalid("weight_block_size is ", Excerpt(block),
                   ", but must be two sizes");
  }
  result.tiles.push_back(method == "fp8" ? Tile{128, 128} : kMxTile);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Quantization> Quantization::FromConfig(
    const Json::Value& config) {
  Quantization result;
  if (config.isNull() || (config.isObject() && config.empty())) return result;
  if (!config.isObject()) return Invalid("must be an object");
  MOE_RETURN_IF_ERROR(ReadMethod(config, result));
  return result;
}

int Quantization::BitsOf(std::string_view module) const {
  const auto own = bits_by_module.find(module);
  return own == bits_by_module.end() ? bits : own->second;
}

}  // namespace moe::pretrained
