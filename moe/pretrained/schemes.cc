#include "moe/pretrained/schemes.h"

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "moe/base/status.h"
#include "moe/formats/nvfp4_layout.h"

namespace moe::pretrained {
namespace {

using QWeights = Quantization::QWeights;

constexpr Tile kNvfp4Tile = {1, Nvfp4Layout::kGroup};
constexpr int64_t kMxBlockBytes = kMxfp4Group / 2;
constexpr int kWordBits = 32;

// Another tensor of the module whose weight is `name`.
std::string Beside(std::string_view name, std::string_view leaf) {
  return absl::StrCat(absl::StripSuffix(name, "weight"), leaf);
}

int64_t WordsFor(int64_t codes, int bits) {
  return CeilDiv(codes * bits, kWordBits);
}

// What the tensor with the elements says of the scheme.
enum class Scheme : uint8_t {
  kFloats,
  kFp8,
  kFp4,
  kInt8,
  kPackedIntegers,  // Of compressed-tensors.
  kMlx,
  kAwq,
  kGptq,
};

absl::StatusOr<Scheme> SchemeOf(const StoredTensor& tensor,
                                const Quantization& quantization) {
  if (absl::EndsWith(tensor.name, "qweight")) {
    MOE_RETURN_IF_ERROR(tensor.ExpectType(ElementType::kI32));
    if (quantization.qweights == QWeights::kNone) {
      return tensor.Error(
          "needs a quantization_config with the quant_method awq or gptq");
    }
    return quantization.qweights == QWeights::kAwq ? Scheme::kAwq
                                                   : Scheme::kGptq;
  }
  switch (tensor.type) {
    case ElementType::kF64:
    case ElementType::kF32:
    case ElementType::kBF16:
    case ElementType::kF16:
      return Scheme::kFloats;
    case ElementType::kF8E4M3:
      return Scheme::kFp8;
    case ElementType::kI8:
      return quantization.has_int8 ? Scheme::kInt8 : Scheme::kFp4;
    case ElementType::kU8:
      return Scheme::kFp4;
    case ElementType::kU32:
      return Scheme::kMlx;
    case ElementType::kI32:
      if (absl::EndsWith(tensor.name, "_packed"))
        return Scheme::kPackedIntegers;
      [[fallthrough]];
    default:
      return tensor.Error(absl::StrCat("is ", NameOf(tensor.type),
                                       ", which is not supported for weights"));
  }
}

// Takes the tensors of one matrix, or of a stack.
class MatrixReader {
 public:
  MatrixReader(const Quantization& quantization, Block& block, std::string name,
               MatrixShape shape)
      : quantization_(quantization),
        block_(block),
        name_(std::move(name)),
        shape_(shape),
        matrix_{.rows = shape.rows, .cols = shape.cols} {}

  absl::StatusOr<Matrix> Read() {
    MOE_ASSIGN_OR_RETURN(matrix_.elements.tensor,
                         block_.Take(Schemes::ElementsName(block_, name_)));
    MOE_ASSIGN_OR_RETURN(const auto packed, block_.Packed(name_));
    if (packed) return ReadWords(*packed);
    MOE_ASSIGN_OR_RETURN(const Scheme scheme,
                         SchemeOf(elements(), quantization_));
    // Codes that share an element say themselves which way they lie.
    if (scheme != Scheme::kFloats && scheme != Scheme::kFp8 &&
        scheme != Scheme::kInt8) {
      shape_.transposed = scheme == Scheme::kAwq || scheme == Scheme::kGptq;
    }
    MOE_RETURN_IF_ERROR(ReadAs(scheme));
    if (scheme != Scheme::kFloats) IgnoreActivationScales();
    return matrix_;
  }

 private:
  absl::StatusOr<Matrix> ReadWords(const ParameterSpec& spec) {
    matrix_.encoding = Encoding::kWords;
    matrix_.words_format = spec.format;
    if (spec.cols() != shape_.cols) {
      return elements().Error(absl::StrCat(
          "has ", spec.cols(), " inputs, but must have ", shape_.cols));
    }
    MOE_RETURN_IF_ERROR(elements().ExpectType(ElementType::kU32));
    MOE_RETURN_IF_ERROR(Fit(matrix_.elements, shape_.rows, spec.row_words()));
    return matrix_;
  }

  absl::Status ReadAs(Scheme scheme) {
    switch (scheme) {
      case Scheme::kFloats:
        return Fit(matrix_.elements, shape_.rows, shape_.cols);
      case Scheme::kFp8:
        return ReadBytes(Encoding::kE4M3);
      case Scheme::kInt8:
        matrix_.packing = Packing::kSignedBytes;
        return ReadBytes(Encoding::kIntegers);
      case Scheme::kFp4:
        return ReadFp4();
      case Scheme::kPackedIntegers:
        return ReadPackedIntegers();
      case Scheme::kMlx:
        return ReadMlx();
      case Scheme::kAwq:
        matrix_.packing = Packing::kAwq;
        MOE_RETURN_IF_ERROR(
            Fit(matrix_.elements, WordsFor(shape_.rows, 4), shape_.cols));
        return ReadQuantizedGroups();
      case Scheme::kGptq:
        return ReadGptq();
    }
    return absl::InternalError("unknown scheme");
  }

  absl::Status ReadBytes(Encoding encoding) {
    matrix_.encoding = encoding;
    matrix_.bits = 8;
    MOE_RETURN_IF_ERROR(Fit(matrix_.elements, shape_.rows, shape_.cols));
    MOE_RETURN_IF_ERROR(TakeScales(ScalesName()));
    return FitConfiguredTile();
  }

  absl::Status ReadFp4() {
    matrix_.encoding = Encoding::kE2M1;
    if (absl::EndsWith(elements().name, "_blocks")) {
      Shape expected = Stacked(shape_.rows, CeilDiv(shape_.cols, kMxTile.cols));
      matrix_.elements.rows = shape_.rows;
      matrix_.elements.cols = expected.back() * kMxBlockBytes;
      expected.push_back(kMxBlockBytes);
      MOE_RETURN_IF_ERROR(elements().ExpectShape(expected));
    } else {
      MOE_RETURN_IF_ERROR(
          Fit(matrix_.elements, shape_.rows, CeilDiv(shape_.cols, 2)));
    }
    MOE_RETURN_IF_ERROR(TakeScales(ScalesName()));
    if (scales().type != ElementType::kF8E4M3) return FitTile(kMxTile);

    MOE_RETURN_IF_ERROR(FitTile(kNvfp4Tile));
    matrix_.whole_scale_divides = absl::EndsWith(elements().name, "_packed");
    MOE_ASSIGN_OR_RETURN(
        const StoredTensor whole,
        block_.Take(name_ + (matrix_.whole_scale_divides ? "_global_scale"
                                                         : "_scale_2")));
    MOE_RETURN_IF_ERROR(whole.ExpectType(ElementType::kF32));
    matrix_.whole_scale = {whole, 1, 1};
    return HasOneForEachMatrix(whole)
               ? absl::OkStatus()
               : whole.ExpectShape({std::max<int64_t>(shape_.stack, 1)});
  }

  absl::Status ReadPackedIntegers() {
    matrix_.encoding = Encoding::kIntegers;
    MOE_RETURN_IF_ERROR(FitPackedRows({4, 8}));
    MOE_RETURN_IF_ERROR(TakeScales(name_ + "_scale"));
    MOE_RETURN_IF_ERROR(FitConfiguredTile());
    block_.Ignore(name_ + "_shape");
    if (block_.Has(name_ + "_g_idx"))
      MOE_RETURN_IF_ERROR(TakeGroups(name_ + "_g_idx", true));
    if (!quantization_.asymmetric && !block_.Has(name_ + "_zero_point"))
      return absl::OkStatus();
    return TakeZeroPoints(name_ + "_zero_point");
  }

  absl::Status ReadMlx() {
    MOE_RETURN_IF_ERROR(FitPackedRows({2, 3, 4, 5, 6, 8}));
    MOE_RETURN_IF_ERROR(TakeScales(Beside(name_, "scales")));
    if (scales().type != ElementType::kF8E8M0) {
      matrix_.encoding = Encoding::kIntegers;
      MOE_RETURN_IF_ERROR(FitTile(StoredGroup()));
      Grid& offsets = matrix_.offsets.emplace();
      MOE_ASSIGN_OR_RETURN(offsets.tensor,
                           block_.Take(Beside(name_, "biases")));
      MOE_RETURN_IF_ERROR(offsets.tensor.ExpectType(scales().type));
      return Fit(offsets, matrix_.scales.rows, matrix_.scales.cols);
    }
    if (matrix_.bits != 4 && matrix_.bits != 8)
      return scales().Error("is U8, which needs codes of 4 or 8 bits");
    matrix_.encoding = matrix_.bits == 4 ? Encoding::kE2M1 : Encoding::kE4M3;
    if (matrix_.bits == 8 || !FitTile(kNvfp4Tile).ok()) return FitTile(kMxTile);
    matrix_.scales.tensor.type = ElementType::kF8E4M3;
    return absl::OkStatus();
  }

  absl::Status ReadGptq() {
    MOE_RETURN_IF_ERROR(FitPackedRows({4, 8}));
    matrix_.zero_points_lack_one = quantization_.qweights == QWeights::kGptq;
    MOE_RETURN_IF_ERROR(ReadQuantizedGroups());
    const std::string groups = Beside(name_, "g_idx");
    const bool scattered = quantization_.scattered && matrix_.scales.cols > 1;
    if (!scattered && !block_.Has(groups)) return absl::OkStatus();
    return TakeGroups(groups, scattered);
  }

  // What AWQ and GPTQ have in common. A module may have its own group size.
  absl::Status ReadQuantizedGroups() {
    matrix_.encoding = Encoding::kIntegers;
    MOE_RETURN_IF_ERROR(TakeScales(Beside(name_, "scales")));
    if (!FitTile(quantization_.tiles.front()).ok())
      MOE_RETURN_IF_ERROR(FitTile(StoredGroup()));
    return TakeZeroPoints(Beside(name_, "qzeros"));
  }

  const StoredTensor& elements() const { return matrix_.elements.tensor; }
  const StoredTensor& scales() const { return matrix_.scales.tensor; }

  Shape Stacked(int64_t rows, int64_t cols) const {
    if (shape_.transposed) std::swap(rows, cols);
    if (shape_.stack == 0) return {rows, cols};
    if (shape_.flat) return {shape_.stack * rows, cols};
    return {shape_.stack, rows, cols};
  }

  // Gives `grid` these sides, if its tensor has them.
  absl::Status Fit(Grid& grid, int64_t rows, int64_t cols) const {
    grid.rows = rows;
    grid.cols = cols;
    grid.transposed = shape_.transposed;
    const Shape expected = Stacked(rows, cols);
    if (expected == Shape{1, cols} && grid.tensor.shape == Shape{cols})
      return absl::OkStatus();
    return grid.tensor.ExpectShape(expected);
  }

  // Modules differ in their bits, so any of `valid` may be the one that fits.
  absl::Status FitPackedRows(std::initializer_list<int> valid) {
    const auto fit = [&](int bits) {
      matrix_.bits = bits;
      return Fit(matrix_.elements, shape_.rows, WordsFor(shape_.cols, bits));
    };
    const int usual = std::ranges::count(valid, quantization_.bits) > 0
                          ? quantization_.bits
                          : 4;
    absl::Status status = fit(usual);
    if (status.ok() ||
        std::ranges::any_of(valid, [&](int bits) { return fit(bits).ok(); })) {
      return absl::OkStatus();
    }
    return status;
  }

  std::string ScalesName() const {
    if (absl::EndsWith(elements().name, "_blocks")) return name_ + "_scales";
    if (absl::EndsWith(elements().name, "_packed") ||
        block_.Has(name_ + "_scale_2"))
      return name_ + "_scale";
    return block_.FirstOf(
        {{name_ + "_scale_inv", name_ + "_scale", Beside(name_, "scale")}});
  }

  absl::Status TakeScales(const std::string& name) {
    StoredTensor& tensor = matrix_.scales.tensor;
    MOE_ASSIGN_OR_RETURN(tensor, block_.Take(name));
    if (IsFloat(tensor.type)) return absl::OkStatus();
    MOE_RETURN_IF_ERROR(tensor.ExpectType(ElementType::kU8));
    tensor.type = ElementType::kF8E8M0;  // Bytes stand for powers of two.
    return absl::OkStatus();
  }

  absl::Status FitTile(Tile tile) {
    matrix_.tile =
        shape_.transposed && tile.rows != 1 ? Tile{tile.cols, tile.rows} : tile;
    return Fit(matrix_.scales, CeilDiv(shape_.rows, matrix_.tile.rows),
               CeilDiv(shape_.cols, matrix_.tile.cols));
  }

  // The tile of a row that the scales divide evenly, or else the whole row.
  Tile StoredGroup() const {
    const int64_t groups =
        scales().size() / std::max<int64_t>(shape_.stack * shape_.rows,
                                            std::max<int64_t>(shape_.rows, 1));
    const bool even =
        groups > 0 && groups <= shape_.cols && shape_.cols % groups == 0;
    return {1, even ? shape_.cols / groups : kWhole};
  }

  // They come in several shapes.
  bool HasOneForEachMatrix(const StoredTensor& tensor) const {
    return tensor.size() == std::max<int64_t>(shape_.stack, 1);
  }

  absl::Status FitConfiguredTile() {
    for (const Tile tile : quantization_.tiles) {
      if (FitTile(tile).ok()) return absl::OkStatus();
    }
    if (FitTile({kWhole, kWhole}).ok() || HasOneForEachMatrix(scales()))
      return absl::OkStatus();
    if (!quantization_.tiles.empty())
      return FitTile(quantization_.tiles.front());
    return scales().Error(
        "needs a quantization_config, which config.json lacks");
  }

  absl::Status TakeZeroPoints(const std::string& name) {
    Grid& grid = matrix_.zero_points.emplace();
    MOE_ASSIGN_OR_RETURN(grid.tensor, block_.Take(name));
    MOE_RETURN_IF_ERROR(grid.tensor.ExpectType(ElementType::kI32));
    const int64_t groups = matrix_.scales.cols;
    MOE_RETURN_IF_ERROR(scales().ExpectShape(Stacked(shape_.rows, groups)));
    return Fit(grid, WordsFor(shape_.rows, matrix_.bits), groups);
  }

  absl::Status TakeGroups(const std::string& name, bool scattered) {
    MOE_ASSIGN_OR_RETURN(const StoredTensor tensor, block_.Take(name));
    matrix_.groups = {tensor, 1, shape_.cols};
    matrix_.scattered = scattered;
    MOE_RETURN_IF_ERROR(tensor.ExpectType(ElementType::kI32));
    return tensor.ExpectShape(shape_.stack == 0
                                  ? Shape{shape_.cols}
                                  : Shape{shape_.stack, shape_.cols});
  }

  // moekit does not round activations as these would have it.
  void IgnoreActivationScales() {
    for (const char* leaf : {"input_scale", "input_global_scale",
                             "input_zero_point", "activation_scale"}) {
      block_.Ignore(Beside(name_, leaf));
    }
    block_.Ignore(name_ + "_activation_scale");
  }

  const Quantization& quantization_;
  Block& block_;
  std::string name_;
  MatrixShape shape_;
  Matrix matrix_;
};

// The length of a row of packed codes, if another tensor gives it; else 0.
absl::StatusOr<int64_t> RecordedCols(Block& block, const std::string& name) {
  if (block.Has(Beside(name, "g_idx"))) {
    MOE_ASSIGN_OR_RETURN(const StoredTensor groups,
                         block.Take(Beside(name, "g_idx")));
    return groups.shape.empty() ? 0 : groups.shape.back();
  }
  if (!block.Has(name + "_shape")) return 0;
  MOE_ASSIGN_OR_RETURN(const StoredTensor shape, block.Take(name + "_shape"));
  if (shape.size() != 2) return 0;
  MOE_ASSIGN_OR_RETURN(const std::vector<int64_t> sides, shape.Integers());
  return sides[1];
}

}  // namespace

absl::StatusOr<Schemes> Schemes::FromConfig(const Json::Value& quantization) {
  Schemes schemes;
  MOE_ASSIGN_OR_RETURN(schemes.quantization_,
                       Quantization::FromConfig(quantization));
  return schemes;
}

std::string Schemes::ElementsName(const Block& block, const std::string& name) {
  // With its scales alone there, it is the codes that are missing.
  if (block.Has(name + "_scales")) return name + "_blocks";
  if (block.Has(name + "_shape") || block.Has(name + "_global_scale"))
    return name + "_packed";
  if (block.Has(Beside(name, "qzeros"))) return Beside(name, "qweight");
  return block.FirstOf(
      {{name, name + "_packed", name + "_blocks", Beside(name, "qweight")}});
}

absl::StatusOr<StoredTensor> Schemes::Unpacked(Block& block,
                                               const std::string& name) const {
  MOE_ASSIGN_OR_RETURN(StoredTensor tensor,
                       block.Take(ElementsName(block, name)));
  MOE_ASSIGN_OR_RETURN(const auto packed, block.Packed(name));
  if (packed) {
    tensor.shape = packed->shape;
    return tensor;
  }
  MOE_ASSIGN_OR_RETURN(const Scheme scheme, SchemeOf(tensor, quantization_));
  // The sides of an empty tensor may be of any size.
  if (tensor.shape.size() < 2 || tensor.bytes == 0) return tensor;
  int64_t& rows = tensor.shape.end()[-2];
  int64_t& cols = tensor.shape.back();
  if (scheme == Scheme::kAwq || scheme == Scheme::kGptq) std::swap(rows, cols);
  if (scheme == Scheme::kAwq) {
    rows *= kWordBits / 4;
  } else if (scheme == Scheme::kFp4) {
    cols *= 2;
  } else if (scheme == Scheme::kPackedIntegers || scheme == Scheme::kMlx ||
             scheme == Scheme::kGptq) {
    MOE_ASSIGN_OR_RETURN(const int64_t recorded, RecordedCols(block, name));
    const std::string full_name = block.FullName(name);
    const int bits =
        quantization_.BitsOf(absl::StripSuffix(full_name, ".weight"));
    cols = recorded > 0 && recorded <= cols * kWordBits
               ? recorded
               : cols * kWordBits / bits;
  }
  return tensor;
}

absl::StatusOr<Matrix> Schemes::Take(Block& block, const std::string& name,
                                     MatrixShape shape) const {
  return MatrixReader(quantization_, block, name, shape).Read();
}

}  // namespace moe::pretrained
