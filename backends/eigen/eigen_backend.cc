// The plain backend: one thread, one expert at a time, everything in f32. It
// is there to be read and to be compared with, not to be fast.

#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "Eigen/Core"
#include "moe/math/scalar.h"
#include "moe/plugin/backend.h"
#include "moe/simd/rows.h"

namespace moe {
namespace {

using Matrix =
    Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using RowVector = Eigen::RowVectorXf;

// The rows of one expert.
class Group {
 public:
  Group(const Plan& plan, int64_t index)
      : plan_(plan),
        index_(index),
        first_(plan.offsets[index]),
        size_(plan.offsets[index + 1] - first_) {}

  int64_t first() const { return first_; }
  int64_t size() const { return size_; }

  Matrix RowsOf(ConstTensor tensor) const {
    return Read(tensor, /*by_token=*/false);
  }
  Matrix TokensOf(ConstTensor tensor) const {
    return Read(tensor, /*by_token=*/true);
  }

  void StoreRows(const Matrix& rows, Tensor tensor) const {
    for (int64_t i = 0; i < size_; ++i) {
      ConvertRow(DType::kF32, rows.row(i).data(), tensor.type,
                 tensor.At(first_ + i), tensor.cols);
    }
  }

  void AddToTokens(const Matrix& rows, Tensor tensor) const {
    for (int64_t i = 0; i < size_; ++i) {
      RowVector::Map(tensor.Row(plan_.tokens[first_ + i]), tensor.cols) +=
          rows.row(i);
    }
  }

  Matrix Weighted(Matrix rows) const {
    for (int64_t i = 0; i < size_; ++i) rows.row(i) *= plan_.Weight(first_ + i);
    return rows;
  }

  Matrix Weights(const Linear& linear) const {
    const ParameterSpec& spec = linear.weight->spec();
    Matrix weights(spec.rows(), spec.cols());
    linear.weight->ReadFloats({index_, 0, spec.rows()}, weights.data());
    return weights;
  }

  Matrix Apply(const Linear& linear, const Matrix& in) const {
    Matrix out = in * Weights(linear).transpose();
    if (linear.bias != nullptr) {
      out.rowwise() += RowVector::Map(
          &linear.bias->values()[index_ * out.cols()], out.cols());
    }
    return out;
  }

  // Sums go through temporaries, since Eigen orders them by the alignment of
  // their destination, which may be the caller's memory.
  void AddGradients(const Linear& linear, const Matrix& in,
                    const Matrix& grad_out, Gradients& gradients) const {
    const int64_t outputs = grad_out.cols();
    if (gradients.Tracks(linear.weight)) {
      float* grad = &gradients.Of(*linear.weight)[index_ * outputs * in.cols()];
      Matrix::Map(grad, outputs, in.cols()) +=
          Matrix(grad_out.transpose() * in);
    }
    if (gradients.Tracks(linear.bias)) {
      RowVector::Map(&gradients.Of(*linear.bias)[index_ * outputs], outputs) +=
          RowVector(grad_out.colwise().sum());
    }
  }

 private:
  Matrix Read(ConstTensor tensor, bool by_token) const {
    Matrix rows(size_, tensor.cols);
    for (int64_t i = 0; i < size_; ++i) {
      const int64_t row = by_token ? plan_.tokens[first_ + i] : first_ + i;
      ConvertRow(tensor.type, tensor.At(row), DType::kF32, rows.row(i).data(),
                 tensor.cols);
    }
    return rows;
  }

  const Plan& plan_;
  int64_t index_;
  int64_t first_;
  int64_t size_;
};

template <typename Body>
absl::Status ForEachGroup(const Plan& plan, const Body& body) {
  for (int64_t index = 0; index < plan.groups(); ++index) {
    if (const Group group(plan, index); group.size() > 0) body(group);
  }
  return absl::OkStatus();
}

struct Activated {
  Matrix hidden;
  Matrix slopes;  // Of a hidden value by each pre-activation that feeds it.
};

Activated Activate(const Activation& activation, bool gated,
                   const Matrix& pre) {
  const int64_t width = gated ? pre.cols() / 2 : pre.cols();
  Activated out{Matrix(pre.rows(), width), Matrix(pre.rows(), pre.cols())};
  for (int64_t r = 0; r < pre.rows(); ++r) {
    for (int64_t i = 0; i < width; ++i) {
      out.hidden(r, i) =
          gated ? scalar::ActivateGated(activation, pre(r, i),
                                        pre(r, width + i), out.slopes(r, i),
                                        out.slopes(r, width + i))
                : scalar::Activate(activation, pre(r, i), out.slopes(r, i));
    }
  }
  return out;
}

class EigenBackend final : public Backend {
 public:
  explicit EigenBackend(Setup& /*setup*/) {}

  std::unique_ptr<Parameter> NewMatrix(ParameterSpec spec) const override {
    return std::make_unique<HostParameter>(std::move(spec));
  }

  DType ActivationType(const Format& /*format*/) const override {
    return DType::kF32;
  }

  int64_t PreActivationWidth(const ParameterSpec& spec) const override {
    return spec.rows();
  }

  absl::Status Project(Context& /*context*/, const Plan& plan, ConstTensor x,
                       const Linear& linear, const Activation& activation,
                       Tensor hidden, Tensor pre) const override {
    return ForEachGroup(plan, [&](const Group& group) {
      Matrix z = group.Apply(linear, group.TokensOf(x));
      if (linear.addend.present()) z += group.RowsOf(linear.addend);
      if (pre.present()) group.StoreRows(z, pre);
      if (!hidden.present()) return;
      group.StoreRows(
          Activate(activation, linear.weight->spec().gated, z).hidden, hidden);
    });
  }

  absl::Status ProjectAndSum(Context& /*context*/, const Plan& plan,
                             ConstTensor hidden, const Linear& linear,
                             Tensor y) const override {
    return ForEachGroup(plan, [&](const Group& group) {
      group.AddToTokens(
          group.Weighted(group.Apply(linear, group.RowsOf(hidden))), y);
    });
  }

  absl::Status ProjectAndSumBackward(Context& /*context*/, const Plan& plan,
                                     ConstTensor pre,
                                     const Activation& activation, bool gated,
                                     const Linear& linear, ConstTensor grad_y,
                                     Tensor grad_pre,
                                     std::span<float> grad_weights,
                                     Gradients& gradients) const override {
    return ForEachGroup(plan, [&](const Group& group) {
      const auto [hidden, slopes] =
          Activate(activation, gated, group.RowsOf(pre));
      const Matrix grad_sum = group.TokensOf(grad_y);
      Matrix grad_hidden = group.Weighted(grad_sum) * group.Weights(linear);
      Eigen::VectorXf dots =
          grad_sum.cwiseProduct(group.Apply(linear, hidden)).rowwise().sum();
      if (linear.addend.present()) {
        const Matrix addend = group.RowsOf(linear.addend);
        grad_hidden += group.Weighted(addend);
        dots += addend.cwiseProduct(hidden).rowwise().sum();
      }
      if (!grad_weights.empty())
        Eigen::VectorXf::Map(&grad_weights[group.first()], group.size()) = dots;
      group.AddGradients(linear, hidden, group.Weighted(grad_sum), gradients);
      group.StoreRows(
          slopes.cwiseProduct(grad_hidden.replicate(1, gated ? 2 : 1)),
          grad_pre);
    });
  }

  absl::Status ProjectBackward(Context& /*context*/, const Plan& plan,
                               ConstTensor x, const Linear& linear,
                               ConstTensor grad_pre, Tensor grad_x,
                               Gradients& gradients) const override {
    return ForEachGroup(plan, [&](const Group& group) {
      const Matrix grad_out = group.RowsOf(grad_pre);
      group.AddGradients(linear, group.TokensOf(x), grad_out, gradients);
      if (grad_x.present())
        group.AddToTokens(grad_out * group.Weights(linear), grad_x);
    });
  }
};

MOE_REGISTER_BACKEND(EigenBackend, "eigen",
                     "the plain reference, on one thread");

}  // namespace
}  // namespace moe
