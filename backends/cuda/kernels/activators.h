// The steps of activation.h on one vector of one row, for the kernels of their
// own and for those that take them straight after a product. `Access` is Rows
// or PackedRows.

#ifndef BACKENDS_CUDA_KERNELS_ACTIVATORS_H_
#define BACKENDS_CUDA_KERNELS_ACTIVATORS_H_

#include <cstdint>

#include "backends/cuda/kernels/activation.h"
#include "backends/cuda/kernels/plan_view.h"
#include "backends/cuda/kernels/vector_formulas.h"
#include "backends/cuda/kernels/vectors.h"

namespace moe::cuda {

// A pre-activation, or something of its shape. A plain one has only gates.
template <typename Access>
struct Halves {
  Halves(ConstTensor tensor, bool gated)
      : gate(Columns(tensor, 0, gated ? tensor.cols / 2 : tensor.cols)),
        up(gated ? Columns(tensor, tensor.cols / 2, tensor.cols / 2)
                 : ConstTensor()) {}

  __device__ void AddTo(int64_t row, int col, Vector& gates,
                        Vector& ups) const {
    if (!gate.present()) return;
    gates.AddScaled(1, gate.Load(row, col));
    if (up.present()) ups.AddScaled(1, up.Load(row, col));
  }
  __device__ void Store(int64_t row, int col, const Vector& gates,
                        const Vector& ups) const {
    if (gate.present()) gate.Store(row, col, gates);
    if (up.present()) up.Store(row, col, ups);
  }

  Access gate;
  Access up;
};

// Returns the activation, and its derivatives.
__device__ inline Vector Activate(const Activation& activation, bool gated,
                                  const Vector& gate, const Vector& up,
                                  Vector& by_gate, Vector& by_up) {
  return gated ? formulas::ActivateGated(activation, gate, up, by_gate, by_up)
               : formulas::Activate(activation, gate, by_gate);
}

template <typename Access>
class Activator {
 public:
  explicit Activator(const Epilogue& epilogue)
      : activation_(epilogue.activation),
        gated_(epilogue.gated),
        bias_(epilogue.bias, gated_),
        addend_(epilogue.addend, gated_),
        pre_(epilogue.pre, gated_),
        hidden_(epilogue.hidden) {}

  __device__ bool gated() const { return gated_; }
  __device__ int cols() const { return hidden_.cols(); }
  // Otherwise any group will do.
  __device__ bool needs_group() const { return bias_.gate.present(); }

  __device__ void Apply(int group, int64_t row, int col, Vector gate,
                        Vector up) const {
    bias_.AddTo(group, col, gate, up);
    addend_.AddTo(row, col, gate, up);
    pre_.Store(row, col, gate, up);
    Vector unused;
    hidden_.Store(row, col,
                  Activate(activation_, gated_, gate, up, unused, unused));
  }

 private:
  Activation activation_;
  bool gated_;
  Halves<Rows> bias_;
  Halves<Access> addend_;
  Halves<Access> pre_;
  Access hidden_;
};

template <typename Access>
class ActivatorBackward {
 public:
  struct Fetched {
    typename Access::Raw gate = {};
    typename Access::Raw up = {};
    float weight = 0;
  };

  ActivatorBackward(const Plan& plan, const ActivationGradient& gradient)
      : plan_(plan),
        activation_(gradient.activation),
        gated_(gradient.gated),
        pre_(gradient.pre, gated_),
        grad_pre_(gradient.grad_pre, gated_),
        weighted_hidden_(gradient.weighted_hidden) {}

  __device__ int cols() const { return pre_.gate.cols(); }

  // Those that Fetch reads.
  template <typename Body>
  __device__ void ForAddresses(int64_t row, int col, const Body& body) const {
    body(&pre_.gate.At(row, col));
    if (gated_) body(&pre_.up.At(row, col));
  }

  __device__ Fetched Fetch(int64_t row, int col) const {
    Fetched fetched{.gate = pre_.gate.Fetch(row, col),
                    .weight = plan_.Weight(row)};
    if (gated_) fetched.up = pre_.up.Fetch(row, col);
    return fetched;
  }

  // `grad` is that of the activation, unweighted. Returns this vector's part of
  // the gradient of the row's weight.
  __device__ float Apply(int64_t row, int col, const Fetched& fetched,
                         const Vector& grad) const {
    Vector by_gate;
    Vector by_up;
    const Vector hidden =
        Activate(activation_, gated_, pre_.gate.Widen(fetched.gate),
                 pre_.gate.Widen(fetched.up), by_gate, by_up);
    const Vector weighted = grad * fetched.weight;
    grad_pre_.Store(row, col, by_gate * weighted, by_up * weighted);
    if (weighted_hidden_.present())
      weighted_hidden_.Store(row, col, hidden * fetched.weight);
    return grad.Dot(hidden);
  }

 private:
  PlanView plan_;
  Activation activation_;
  bool gated_;
  Halves<Access> pre_;
  Halves<Access> grad_pre_;
  Access weighted_hidden_;
};

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_KERNELS_ACTIVATORS_H_
