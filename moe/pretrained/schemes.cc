#include "moe/pretrained/schemes.h"

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "moe/base/status.h"
#include "moe/config/config.h"
#include "moe/config/json.h"
#include "moe/formats/codebooks.h"

namespace moe::pretrained {
namespace {

constexpr Tile kMxTile = {1, kMxfp4Group};
constexpr int64_t kMxBlockBytes = kMxfp4Group / 2;
// A side that no matrix reaches.
constexpr int64_t kWhole = 4 * kLargestWidth;

absl::Status CheckAmong(std::string_view key, const Json::Value& value,
                        const std::vector<std::string>& valid) {
  if (value.isString() && std::ranges::count(valid, value.asString()) > 0) {
    return absl::OkStatus();
  }
  return absl::UnimplementedError(absl::StrCat(
      key, " is ", Excerpt(value),
      ", which is not supported. Supported: ", absl::StrJoin(valid, ", ")));
}

Shape Stacked(const MatrixShape& shape, int64_t rows, int64_t cols) {
  if (shape.transposed) std::swap(rows, cols);
  if (shape.stack == 0) return {rows, cols};
  if (shape.flat) return {shape.stack * rows, cols};
  return {shape.stack, rows, cols};
}

absl::StatusOr<Encoding> EncodingOf(const StoredTensor& tensor) {
  const bool packed = absl::EndsWith(tensor.name, "_packed");
  switch (tensor.type) {
    case ElementType::kF64:
    case ElementType::kF32:
    case ElementType::kBF16:
    case ElementType::kF16:
      return Encoding::kFloats;
    case ElementType::kF8E4M3:
      return Encoding::kE4M3;
    case ElementType::kU8:
    case ElementType::kI8:
      return Encoding::kE2M1;
    case ElementType::kI32:
      if (packed) return Encoding::kInt4;
      [[fallthrough]];
    default:
      return tensor.Error(absl::StrCat("is ", NameOf(tensor.type),
                                       ", which is not supported for weights"));
  }
}

int64_t WeightsPerElement(Encoding encoding) {
  if (encoding == Encoding::kInt4) return 8;
  return encoding == Encoding::kE2M1 ? 2 : 1;
}

std::string ScalesName(const Block& block, const std::string& name,
                       std::string_view elements) {
  if (absl::EndsWith(elements, "_blocks")) return name + "_scales";
  if (absl::EndsWith(elements, "_packed")) return name + "_scale";
  return block.FirstOf(
      {{name + "_scale_inv", name + "_scale",
        absl::StrCat(absl::StripSuffix(name, "weight"), "scale")}});
}

// moekit does not round activations as these would have it.
void IgnoreActivationScales(Block& block, const std::string& name) {
  const std::string_view module = absl::StripSuffix(name, "weight");
  for (const char* leaf :
       {"input_scale", "input_zero_point", "activation_scale"}) {
    block.Ignore(absl::StrCat(module, leaf));
  }
  block.Ignore(name + "_activation_scale");
}

absl::Status TakeZeroPoints(Block& block, const std::string& name,
                            const MatrixShape& shape, Matrix& matrix) {
  Grid& grid = matrix.zero_points.emplace();
  MOE_ASSIGN_OR_RETURN(grid.tensor, block.Take(name + "_zero_point"));
  grid.rows = CeilDiv(shape.rows, WeightsPerElement(Encoding::kInt4));
  grid.cols = matrix.scales.cols;
  MOE_RETURN_IF_ERROR(grid.tensor.ExpectType(ElementType::kI32));
  MOE_RETURN_IF_ERROR(
      matrix.scales.tensor.ExpectShape(Stacked(shape, shape.rows, grid.cols)));
  return grid.tensor.ExpectShape(Stacked(shape, grid.rows, grid.cols));
}

}  // namespace

absl::StatusOr<Schemes> Schemes::FromConfig(const Json::Value& quantization) {
  Schemes schemes;
  if (quantization.isNull() ||
      (quantization.isObject() && quantization.empty())) {
    return schemes;
  }
  if (!quantization.isObject()) return Invalid("must be an object");
  const Json::Value& method = quantization["quant_method"];
  if (method.isNull() && quantization.isMember("bits")) {
    return absl::UnimplementedError(
        "MLX's quantised weights are not supported; use the original model");
  }
  MOE_RETURN_IF_ERROR(
      CheckAmong("quant_method", method,
                 {"fp8", "mxfp8", "mxfp4", "compressed-tensors", "modelopt"}));
  if (method == "modelopt") {
    // Its FP8 has one scale for a matrix, which needs no tile.
    MOE_RETURN_IF_ERROR(CheckAmong("quant_algo", quantization["quant_algo"],
                                   {"FP8", "MIXED_PRECISION"}));
    return schemes;
  }
  const Json::Value& block = quantization["weight_block_size"];
  if (method == "compressed-tensors") {
    MOE_RETURN_IF_ERROR(schemes.ReadCompressedTensors(quantization));
  } else if (block.isArray() && block.size() == 2) {
    MOE_RETURN_IF_ERROR(
        Within("weight_block_size", schemes.AddTile(block[0], block[1])));
  } else if (!block.isNull()) {
    return Invalid("weight_block_size is ", Excerpt(block),
                   ", but must be two sizes");
  } else {
    schemes.tiles_.push_back(method == "fp8" ? Tile{128, 128} : kMxTile);
  }
  return schemes;
}

absl::Status Schemes::ReadCompressedTensors(const Json::Value& quantization) {
  MOE_RETURN_IF_ERROR(CheckAmong(
      "format", quantization["format"],
      {"pack-quantized", "float-quantized", "naive-quantized",
       "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"}));
  if (!quantization["transform_config"].empty()) {
    return absl::UnimplementedError("transform_config is not supported");
  }
  absl::Status unsupported;
  int supported = 0;
  int asymmetric = 0;
  for (const Json::Value& group : quantization["config_groups"]) {
    if (!group.isObject() || !group["weights"].isObject()) continue;
    const Json::Value& weights = group["weights"];
    if (weights["num_bits"] != 4 &&
        (weights["num_bits"] != 8 || weights["type"] != "float")) {
      unsupported = absl::UnimplementedError(
          absl::StrCat("num_bits is ", Excerpt(weights["num_bits"]),
                       ", but only 4-bit integers and 4-bit and 8-bit floats "
                       "are supported"));
      continue;
    }
    ++supported;
    if (weights["symmetric"] == false) ++asymmetric;
    const Json::Value& block = weights["block_structure"];
    if (block.isArray()) {
      MOE_RETURN_IF_ERROR(
          Within("block_structure", AddTile(block[0], block[1])));
    } else if (!weights["group_size"].isNull() && weights["group_size"] != -1) {
      MOE_RETURN_IF_ERROR(
          Within("group_size", AddTile(1, weights["group_size"])));
    } else {
      tiles_.push_back({1, kWhole});
    }
  }
  asymmetric_ = supported > 0 && asymmetric == supported;
  // Other groups may be for attention; the tensors' shapes will tell.
  return supported > 0 ? absl::OkStatus() : unsupported;
}

absl::Status Schemes::AddTile(const Json::Value& rows,
                              const Json::Value& cols) {
  for (const Json::Value* side : {&rows, &cols}) {
    if (!side->isUInt() || side->asUInt() == 0) {
      return Invalid(Excerpt(*side), " is not a positive integer");
    }
  }
  tiles_.push_back({rows.asInt64(), cols.asInt64()});
  return absl::OkStatus();
}

std::string Schemes::ElementsName(const Block& block, const std::string& name) {
  // With its scales alone there, it is the codes that are missing.
  if (block.Has(name + "_scales")) return name + "_blocks";
  if (block.Has(name + "_shape")) return name + "_packed";
  return block.FirstOf({{name, name + "_packed", name + "_blocks"}});
}

absl::Status Schemes::TakeScales(Block& block, const std::string& name,
                                 const MatrixShape& shape,
                                 Matrix& matrix) const {
  Grid& scales = matrix.scales;
  MOE_ASSIGN_OR_RETURN(
      scales.tensor,
      block.Take(ScalesName(block, name, matrix.elements.tensor.name)));
  if (!IsFloat(scales.tensor.type)) {
    MOE_RETURN_IF_ERROR(scales.tensor.ExpectType(ElementType::kU8));
  }
  scales.transposed = shape.transposed;
  const auto fits = [&](Tile tile) {
    matrix.tile =
        shape.transposed && tile.rows != 1 ? Tile{tile.cols, tile.rows} : tile;
    scales.rows = CeilDiv(shape.rows, matrix.tile.rows);
    scales.cols = CeilDiv(shape.cols, matrix.tile.cols);
    return scales.tensor.ExpectShape(Stacked(shape, scales.rows, scales.cols));
  };
  if (matrix.encoding == Encoding::kE2M1) {
    return scales.tensor.type == ElementType::kF8E4M3
               ? scales.tensor.Error(
                     "is a scale of NVFP4, which is not supported")
               : fits(kMxTile);
  }
  for (const Tile tile : tiles_) {
    if (fits(tile).ok()) return absl::OkStatus();
  }
  // One scale for a whole matrix comes in several shapes.
  if (fits({kWhole, kWhole}).ok() ||
      scales.tensor.size() == std::max<int64_t>(shape.stack, 1)) {
    return absl::OkStatus();
  }
  if (tiles_.empty()) {
    return scales.tensor.Error(
        "needs a quantization_config, which config.json lacks");
  }
  return fits(tiles_.front());
}

absl::StatusOr<MatrixShape> Schemes::StoredShape(
    Block& block, const std::string& name) const {
  MOE_ASSIGN_OR_RETURN(const StoredTensor tensor,
                       block.Take(ElementsName(block, name)));
  MOE_ASSIGN_OR_RETURN(const Encoding encoding, EncodingOf(tensor));
  if (tensor.shape.empty() || tensor.shape.size() > 2 || tensor.size() == 0) {
    return tensor.Error(absl::StrCat("has shape ", ShapeText(tensor.shape),
                                     ", but must be a matrix"));
  }
  return MatrixShape{tensor.size() / tensor.shape.back(),
                     tensor.shape.back() * WeightsPerElement(encoding)};
}

absl::StatusOr<Matrix> Schemes::Take(Block& block, const std::string& name,
                                     MatrixShape shape) const {
  Matrix matrix{.rows = shape.rows, .cols = shape.cols};
  Grid& elements = matrix.elements;
  MOE_ASSIGN_OR_RETURN(elements.tensor, block.Take(ElementsName(block, name)));
  MOE_ASSIGN_OR_RETURN(matrix.encoding, EncodingOf(elements.tensor));
  const int64_t per_element = WeightsPerElement(matrix.encoding);
  // Nibbles are always packed along the inputs.
  if (per_element > 1) shape.transposed = false;
  elements.rows = shape.rows;
  elements.cols = CeilDiv(shape.cols, per_element);
  elements.transposed = shape.transposed;
  Shape expected = Stacked(shape, elements.rows, elements.cols);
  if (absl::EndsWith(elements.tensor.name, "_blocks")) {
    expected.back() = CeilDiv(shape.cols, kMxTile.cols);
    elements.cols = expected.back() * kMxBlockBytes;
    expected.push_back(kMxBlockBytes);
  }
  if (expected != Shape{1, elements.tensor.size()} ||
      elements.tensor.shape.size() != 1) {
    MOE_RETURN_IF_ERROR(elements.tensor.ExpectShape(expected));
  }
  if (matrix.encoding == Encoding::kFloats) return matrix;

  MOE_RETURN_IF_ERROR(TakeScales(block, name, shape, matrix));
  IgnoreActivationScales(block, name);
  block.Ignore(name + "_shape");
  if (matrix.encoding == Encoding::kInt4 &&
      (asymmetric_ || block.Has(name + "_zero_point"))) {
    MOE_RETURN_IF_ERROR(TakeZeroPoints(block, name, shape, matrix));
  }
  return matrix;
}

}  // namespace moe::pretrained
