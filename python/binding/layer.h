// The layer that Python holds, and what every call on it begins with. The
// interfaces for NumPy and for PyTorch are both methods of this one class.

#ifndef PYTHON_BINDING_LAYER_H_
#define PYTHON_BINDING_LAYER_H_

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <span>
#include <tuple>
#include <vector>

#include "moe/training/trainer.h"
#include "python/binding/arrays.h"

namespace moe::python {

class Queue;

// A parameter that has values only during a call, which brings them.
struct Borrower {
  Parameter* parameter;
  bool interleaved;
};

class Layer {
 public:
  // With every parameter frozen, which any format allows.
  explicit Layer(MoELayer layer, std::vector<Borrower> borrowers = {});
  explicit Layer(Trainer trainer);

  // Its config, specs and router never change, so reading them needs no Call.
  const MoELayer& layer() const { return trainer_.layer(); }

 private:
  friend class Call;

  // Needs the interpreter lock.
  std::shared_mutex& mutex();

  Trainer trainer_;
  std::vector<Borrower> borrowers_;
  std::unique_ptr<std::shared_mutex> mutex_;
  int forks_ = -1;
};

// What PyTorch lends to a call: an array for each of the layer's borrowers, a
// number of its threads, and, if the arrays are on a GPU, its stream there.
using Loan = std::tuple<std::vector<Array>, int, std::optional<uintptr_t>>;

// While it lives, the interpreter lock is released and the layer is locked.
class Call {
 public:
  enum Access : uint8_t { kRead, kWrite };

  // Runs on `host_threads` of PyTorch's, or, if that is 0, as the config says.
  Call(Layer& layer, Access access, int host_threads = 0)
      : Call(layer, access, host_threads, nullptr) {}
  Call(Layer& layer, const Loan& loan);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  Context& context() const { return context_; }
  Arena& scratch() const { return context_.scratch(); }
  Trainer& trainer() const { return trainer_; }
  MoELayer& layer() const { return trainer_.layer(); }

  // Null unless the caller's arrays are on a GPU.
  Queue* queue() const { return queue_; }
  // The context for those arrays.
  Context& side() const {
    return context_.On(queue_ == nullptr ? nullptr : layer().device());
  }
  bool capturing() const { return side().Capturing(); }

  // Each row of the second-last axis of `x` is a step of a sequence.
  Batch BatchOf(const Input& x, const Flat<uint8_t>& mask,
                const Flat<int32_t>& token_ids) const;

 private:
  Call(Layer& layer, Access access, int host_threads, Queue* queue);

  std::shared_mutex& mutex_;
  Unlocked unlocked_;
  Queue* queue_;
  std::unique_lock<std::mutex> queueing_;
  std::shared_lock<std::shared_mutex> reading_;
  std::unique_lock<std::shared_mutex> writing_;
  Trainer& trainer_;
  Context& context_;
  Arena::Scope scope_;
  std::optional<Arena::Scope> device_scope_;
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
