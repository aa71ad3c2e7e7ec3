// The layer that Python holds, and what every call on it begins with. The
// interfaces for NumPy and for PyTorch are both methods of this one class.

#ifndef PYTHON_BINDING_LAYER_H_
#define PYTHON_BINDING_LAYER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "moe/training/trainer.h"
#include "python/binding/arrays.h"
#include "python/binding/turn.h"

namespace moe::python {

// A parameter that has values only during a call, which brings them.
struct Borrower {
  Parameter* parameter;
  bool interleaved;
};

class Layer {
 public:
  // With every parameter frozen, which any format allows.
  explicit Layer(MoELayer layer, std::vector<Borrower> borrowers = {},
                 std::shared_ptr<Lock> lock = std::make_shared<Lock>());
  explicit Layer(Trainer trainer);

  // Its config, specs and router never change, so reading them needs no Call.
  const MoELayer& layer() const { return trainer_.layer(); }
  ParameterSet& parameters() { return trainer_.layer().parameters(); }
  const std::shared_ptr<Lock>& lock() const { return lock_; }

  Turn Begin(Turn::Access access, int host_threads = 0) {
    return {*lock_, access, PlaceFor(host_threads)};
  }

 private:
  friend class Call;

  Place PlaceFor(int host_threads, std::optional<uintptr_t> stream = {}) const {
    return {layer().config().backend, layer().device(), host_threads, stream};
  }

  Trainer trainer_;
  std::vector<Borrower> borrowers_;
  std::shared_ptr<Lock> lock_ = std::make_shared<Lock>();
};

// What PyTorch lends to a call: an array for each of the layer's borrowers, a
// number of its threads, and, if the arrays are on a GPU, its stream there.
using Loan = std::tuple<std::vector<Array>, int, std::optional<uintptr_t>>;

// A turn on a Layer, during which it has the weights that it borrows.
class Call : public Turn {
 public:
  Call(Layer& layer, Access access, int host_threads = 0)
      : Turn(*layer.lock_, access, layer.PlaceFor(host_threads)),
        trainer_(layer.trainer_) {}
  Call(Layer& layer, const Loan& loan);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  Trainer& trainer() const { return trainer_; }
  MoELayer& layer() const { return trainer_.layer(); }

  // Each row of the second-last axis of `x` is a step of a sequence.
  Batch BatchOf(const Input& x, const Flat<uint8_t>& mask,
                const Flat<int32_t>& token_ids) const;

 private:
  Trainer& trainer_;
  std::span<const Borrower> borrowers_;
};

// For training with that seed or, if it is negative, for inference.
Batch WithSeed(Batch batch, int64_t seed);

// Creating, saving, and parameters.
void BindStorage(nb::class_<Layer>& layer);
// Passes whose state the layer's own trainer keeps.
void BindTrainer(nb::class_<Layer>& layer);
// Passes whose state the caller keeps, for automatic differentiation.
void BindPasses(nb::module_& module, nb::class_<Layer>& layer);
// Layers whose experts are divided among ranks.
void BindRanks(nb::module_& module, nb::class_<Layer>& layer);

}  // namespace moe::python

#endif  // PYTHON_BINDING_LAYER_H_
