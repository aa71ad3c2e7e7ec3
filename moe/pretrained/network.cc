#include "moe/pretrained/network.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "absl/strings/substitute.h"
#include "moe/base/status.h"

namespace moe::pretrained {
namespace {

constexpr int kTransposed = Layout::kUpTransposed | Layout::kDownTransposed;

// clang-format off
constexpr Layout kLayouts[] = {
  // A tensor for each expert.
  {"proj", "experts.$0.", "gate_proj.weight", "up_proj.weight", "down_proj.weight"},
  {"w123", "experts.$0.", "w1.weight", "w3.weight", "w2.weight"},
  {"joined", "experts.$0.", "", "gate_up_proj.weight", "down_proj.weight"},
  {"plain", "experts.$0.", "", "up_proj.weight", "down_proj.weight"},
  {"switch", "experts.expert_$0.", "", "wi.weight", "wo.weight"},
  // A tensor for all of them.
  {"fused", "experts.", "", "gate_up_proj", "down_proj"},
  {"fused_plain", "experts.", "", "up_proj", "down_proj"},
  {"fused_transposed", "experts.", "", "gate_up_proj", "down_proj", kTransposed},
  {"fused_either_way", "experts.", "", "gate_up_proj", "down_proj", Layout::kEitherWay},
  {"gpt_oss", "experts.", "", "gate_up_proj", "down_proj", kTransposed | Layout::kInterleaved},
  {"aria", "experts.", "", "fc1.weight", "fc2.weight", kTransposed},
  {"dbrx", "experts.mlp.", "w1", "v1", "w2", Layout::kFlat | Layout::kDownTransposed},
  {"granite", "", "", "input_linear.weight", "output_linear.weight"},
  {"stacked", "", "gate_proj.weight", "up_proj.weight", "down_proj.weight"},
  // moekit's own packed file.
  {"packed", "experts.", "", "gate_up", "down"},
  {"packed_plain", "experts.", "", "up", "down"},
  // MLX stacks them, whatever the family does.
  {"mlx", "switch_mlp.", "gate_proj.weight", "up_proj.weight", "down_proj.weight"},
  {"mlx_experts", "experts.", "gate_proj.weight", "up_proj.weight", "down_proj.weight"},
  {"mlx_gemma", "experts.switch_glu.", "gate_proj.weight", "up_proj.weight", "down_proj.weight"},
  {"mlx_plain", "switch_mlp.", "", "fc1.weight", "fc2.weight"},
};
// clang-format on

std::string BiasName(std::string_view matrix) {
  return absl::ConsumeSuffix(&matrix, "weight") ? absl::StrCat(matrix, "bias")
                                                : absl::StrCat(matrix, "_bias");
}

std::vector<Matrix> Unstack(const Matrix& first, int64_t count) {
  std::vector<Matrix> matrices;
  matrices.reserve(count);
  for (int64_t i = 0; i < count; ++i) matrices.push_back(first.InStack(i));
  return matrices;
}

Source Whole(const std::vector<Matrix>& matrices) {
  Source source;
  for (const Matrix& matrix : matrices) source.push_back({matrix});
  return source;
}

// For each expert, its gates and then its ups.
Source Paired(const std::vector<Matrix>& gates, const std::vector<Matrix>& ups,
              int64_t first_up, int64_t step) {
  Source source;
  for (size_t i = 0; i < gates.size(); ++i) {
    source.push_back({gates[i], 0, step});
    source.push_back({ups[i], first_up, step});
  }
  return source;
}

}  // namespace

const Layout& Layout::Named(std::string_view name) {
  return *std::ranges::find(kLayouts, name, &Layout::name);
}

Network Network::Routed(const Block& block, std::string_view layout,
                        NetworkShape shape) {
  const auto in = [&](std::string_view name) {
    return Network(Layout::Named(name), Layout::Named(name).prefix, shape);
  };
  if (in(layout).IsIn(block)) return in(layout);
  for (const char* other :
       shape.gated ? std::vector{"fused", "proj", "w123", "mlx", "mlx_experts",
                                 "mlx_gemma", "packed"}
                   : std::vector{"fused_plain", "mlx_plain", "packed_plain"}) {
    if (in(other).IsIn(block)) return in(other);
  }
  return in(layout);
}

Network Network::Shared(const Block& block, std::string_view layout,
                        const std::string& prefix, NetworkShape shape) {
  for (const std::string_view where : {prefix.c_str(), "shared_experts."}) {
    for (const std::string_view name : {layout, {"proj"}, {"joined"}}) {
      const Layout& candidate = Layout::Named(name);
      const std::string up = absl::StrCat(where, candidate.up);
      if (block.Has(Schemes::ElementsName(block, up)))
        return {candidate, where, shape};
    }
  }
  return {Layout::Named(layout), prefix, shape};
}

bool Network::stacked() const {
  return shape_.count > 0 && !absl::StrContains(prefix_, "$0");
}

std::string Network::NameOf(std::string_view matrix, int64_t expert) const {
  std::string name = prefix_;
  if (absl::StrContains(name, "$0")) name = absl::Substitute(name, expert);
  return absl::StrCat(name, matrix);
}

bool Network::IsIn(const Block& block) const {
  return std::ranges::any_of(
      std::initializer_list<std::string_view>{layout_.up, layout_.down},
      [&](std::string_view matrix) {
        return block.Has(Schemes::ElementsName(block, NameOf(matrix, 0)));
      });
}

absl::StatusOr<bool> Network::Transposed(Block& block,
                                         Layout::Quirk which) const {
  if (!layout_.Has(Layout::kEitherWay)) return layout_.Has(which);
  // One of the two may be square, but never both.
  for (const bool up : {true, false}) {
    const std::string name = NameOf(up ? layout_.up : layout_.down, 0);
    MOE_ASSIGN_OR_RETURN(const StoredTensor tensor,
                         block.Take(Schemes::ElementsName(block, name)));
    if (tensor.shape.size() != 3 || tensor.shape[1] == tensor.shape[2])
      continue;
    return tensor.shape[up ? 1 : 2] == shape_.d_model;
  }
  return false;
}

absl::StatusOr<int64_t> Network::StoredWidth(Block& block,
                                             const Schemes& schemes) const {
  MOE_ASSIGN_OR_RETURN(const StoredTensor up,
                       schemes.Unpacked(block, NameOf(layout_.up, 0)));
  MOE_ASSIGN_OR_RETURN(const bool transposed,
                       Transposed(block, Layout::kUpTransposed));
  const bool flat = layout_.Has(Layout::kFlat);
  const size_t axis =
      (stacked() && !flat ? 1 : 0) + (transposed && IsFloat(up.type) ? 1 : 0);
  if (up.shape.size() <= axis) {
    return up.Error(absl::StrCat("has shape ", ShapeText(up.shape),
                                 ", too few dimensions"));
  }
  return up.shape[axis] / (flat ? shape_.count : 1) /
         (shape_.gated && layout_.gate.empty() ? 2 : 1);
}

absl::StatusOr<std::vector<Matrix>> Network::TakeMatrices(
    Block& block, const Schemes& schemes, std::string_view matrix,
    MatrixShape shape) const {
  if (stacked()) {
    shape.stack = shape_.count;
    shape.flat = layout_.Has(Layout::kFlat);
    MOE_ASSIGN_OR_RETURN(const Matrix first,
                         schemes.Take(block, NameOf(matrix, 0), shape));
    return Unstack(first, shape_.count);
  }
  std::vector<Matrix> matrices;
  for (int64_t expert = 0; expert < std::max<int64_t>(shape_.count, 1);
       ++expert) {
    MOE_ASSIGN_OR_RETURN(matrices.emplace_back(),
                         schemes.Take(block, NameOf(matrix, expert), shape));
  }
  return matrices;
}

absl::StatusOr<std::vector<Matrix>> Network::TakeBiases(Block& block,
                                                        std::string_view matrix,
                                                        int64_t rows) const {
  std::vector<Matrix> biases;
  for (int64_t expert = 0; expert < std::max<int64_t>(shape_.count, 1);
       ++expert) {
    MOE_ASSIGN_OR_RETURN(const StoredTensor tensor,
                         block.Take(BiasName(NameOf(matrix, expert))));
    MOE_RETURN_IF_ERROR(tensor.ExpectShape(stacked() ? Shape{shape_.count, rows}
                                                     : Shape{rows}));
    MOE_ASSIGN_OR_RETURN(biases.emplace_back(), FloatMatrix(tensor, rows, 1));
    if (stacked()) return Unstack(biases.front(), shape_.count);
  }
  return biases;
}

absl::Status Network::Take(Block& block, const Schemes& schemes, int64_t width,
                           const std::string& branch, Sources& sources) const {
  MOE_ASSIGN_OR_RETURN(const bool up_transposed,
                       Transposed(block, Layout::kUpTransposed));
  MOE_ASSIGN_OR_RETURN(const bool down_transposed,
                       Transposed(block, Layout::kDownTransposed));
  const bool joined = shape_.gated && layout_.gate.empty();
  const MatrixShape up_shape{.rows = width * (joined ? 2 : 1),
                             .cols = shape_.d_model,
                             .transposed = up_transposed};
  const MatrixShape down_shape{
      .rows = shape_.d_model, .cols = width, .transposed = down_transposed};
  for (const bool bias : {false, true}) {
    if (bias && !shape_.bias) break;
    const auto take = [&](std::string_view matrix, const MatrixShape& shape) {
      return bias ? TakeBiases(block, matrix, shape.rows)
                  : TakeMatrices(block, schemes, matrix, shape);
    };
    const auto source = [&](std::string_view name) -> Source& {
      return sources[absl::StrCat(branch, ".", name, bias ? "_bias" : "")];
    };
    MOE_ASSIGN_OR_RETURN(const std::vector<Matrix> ups,
                         take(layout_.up, up_shape));
    if (!shape_.gated) {
      source("up") = Whole(ups);
    } else if (!joined) {
      MOE_ASSIGN_OR_RETURN(const std::vector<Matrix> gates,
                           take(layout_.gate, up_shape));
      source("gate_up") = Paired(gates, ups, 0, 1);
    } else {
      source("gate_up") = layout_.Has(Layout::kInterleaved)
                              ? Paired(ups, ups, 1, 2)
                              : Whole(ups);
    }
    MOE_ASSIGN_OR_RETURN(const std::vector<Matrix> downs,
                         take(layout_.down, down_shape));
    source("down") = Whole(downs);
  }
  return absl::OkStatus();
}

void Network::IgnoreExperts(Block& block, int64_t first, int64_t count) const {
  for (int64_t expert = first; expert < first + count; ++expert) {
    block.Ignore(NameOf(layout_.gate, expert));
    block.Ignore(NameOf(layout_.up, expert));
  }
}

}  // namespace moe::pretrained
