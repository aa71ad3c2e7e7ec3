// The matrix of a linear layer that Python has packed.

#ifndef PYTHON_BINDING_DENSE_H_
#define PYTHON_BINDING_DENSE_H_

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "moe/dense/dense_layer.h"
#include "python/binding/turn.h"

namespace moe::python {

class Dense {
 public:
  // It has no values until they are written.
  static Dense Create(int64_t inputs, int64_t outputs,
                      const std::string& weights, int scale_group, bool on_gpu);

  explicit Dense(DenseLayer layer) : layer_(std::move(layer)) {}

  const DenseLayer& layer() const { return layer_; }
  ParameterSet& parameters() { return layer_.parameters(); }

  Turn Begin(Turn::Access access, int host_threads = 0,
             std::optional<uintptr_t> stream = {}) {
    return {lock_,
            access,
            {layer_.config().backend, layer_.weight().device(), host_threads,
             stream}};
  }

 private:
  DenseLayer layer_;
  Lock lock_;
};

void BindDense(nb::module_& module);

}  // namespace moe::python

#endif  // PYTHON_BINDING_DENSE_H_
