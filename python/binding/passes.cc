// PyTorch's passes, in main memory or on a GPU. The caller keeps each pass's
// Tape and the load, and brings the memory of every result. On a GPU, arrays
// are contiguous, and a call does not wait unless it needs the host.

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "moe/base/status.h"
#include "moe/simd/rows.h"
#include "nanobind/stl/array.h"
#include "nanobind/stl/map.h"
#include "nanobind/stl/optional.h"
#include "nanobind/stl/string.h"
#include "nanobind/stl/tuple.h"
#include "nanobind/stl/vector.h"
#include "python/binding/allocator.h"
#include "python/binding/layer.h"
#include "python/binding/queue.h"
#include "python/binding/routing.h"

namespace moe::python {
namespace {

template <typename T>
using Dense = nb::ndarray<T, nb::c_contig>;

// What a backward pass needs of its forward pass. On a GPU its memory goes back
// to its stream, for the next pass there, unless a graph or another stream may
// still use it.
class Tape {
 public:
  explicit Tape(bool activations)
      : keep_(activations ? Cache::Keep::kActivations : Cache::Keep::kRouting) {
  }
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;
  ~Tape() {
    if (home_ != nullptr) home_->GiveBack(keep_, std::move(cache_));
  }

  bool keeps_activations() const { return keep_ == Cache::Keep::kActivations; }

  Cache& ForForward(const Call& call) {
    if (cache_ != nullptr) Check(Invalid("a tape records only one pass"));
    home_ = call.capturing() ? nullptr : call.queue();
    cache_ = home_ == nullptr ? std::make_unique<Cache>(keep_)
                              : home_->TakeCache(keep_);
    return *cache_;
  }

  const Cache& ForBackward(const Call& call) {
    if (cache_ == nullptr) Check(Invalid("the tape has recorded no pass"));
    if (call.queue() != home_ || call.capturing()) home_ = nullptr;
    return *cache_;
  }

  // Computes the auxiliary losses, on the host.
  double Loss(const Call& call, const AuxiliaryWeights& weights) {
    if (call.capturing()) {
      Check(absl::FailedPreconditionError(
          "auxiliary losses are computed on the host, and cannot be captured "
          "in a CUDA graph"));
    }
    const RouterLogits logits = RouterLogits::Of(call.layer(), *cache_);
    Tensor grad;
    if (keeps_activations() && weights.any()) {
      grad_logits_.resize(logits.logits.rows * logits.logits.cols);
      grad = {grad_logits_.data(), logits.logits.rows, logits.logits.cols};
    }
    return Take(ComputeAuxiliaryLosses(call.context(), logits, weights, grad))
        .total();
  }

  // In scratch memory. Absent if there was no loss on the logits.
  Tensor GradientOfLogits(const Call& call, float grad_loss) const {
    if (grad_logits_.empty()) return {};
    const auto grad = call.scratch().Allocate<float>(std::ssize(grad_logits_));
    std::ranges::transform(grad_logits_, grad.begin(),
                           [&](float value) { return value * grad_loss; });
    const int64_t choices = call.layer().routing_choices();
    return {grad.data(), std::ssize(grad) / choices, choices};
  }

  // Of a pass that routed in main memory.
  std::optional<Routed> routed;

 private:
  Cache::Keep keep_;
  std::unique_ptr<Cache> cache_;
  Queue* home_ = nullptr;
  std::vector<float> grad_logits_;
};

// Runs `body(call)`. Other ranks would wait for one that failed alone.
template <typename Body>
auto InStep(Layer& self, const Loan& loan, const Body& body) {
  try {
    return body(Call(self, loan));
  } catch (const Failure& failure) {
    Ranks* ranks = RanksOf(self.layer().partition());
    if (ranks == nullptr) throw;
    throw Failure{ranks->Report(failure.status)};
  }
}

// On a GPU, the ids are int32 and the gates f32. Otherwise the ids are int64,
// and both are converted here: PyTorch would take longer than a small pass.
SlotRouting RoutingOf(const Call& call, const Array& ids, const Array& gates) {
  const auto count = static_cast<int64_t>(ids.size());
  const int64_t slots = ids.shape_ptr()[1];
  if (call.queue() != nullptr) {
    return {slots, std::span(static_cast<const int32_t*>(ids.data()), count),
            std::span(static_cast<const float*>(gates.data()), count)};
  }
  const ConstTensor rows = ReadRows("the gates", Input(gates), call.scratch());
  const auto experts = call.scratch().Allocate<int32_t>(count);
  const auto weights = call.scratch().Allocate<float>(count);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t id = static_cast<const int64_t*>(
        ids.data())[i / slots * ids.stride(0) + i % slots * ids.stride(1)];
    experts[i] = static_cast<int32_t>(std::clamp<int64_t>(id, -1, INT32_MAX));
    if (i % slots == 0)
      ConvertRow(rows.type, rows.At(i / slots), DType::kF32, &weights[i],
                 slots);
  }
  return {slots, experts, weights};
}

// With `ids` and `gates`, both [T, K], only the routed experts run. Returns the
// auxiliary loss, if `losses` has the balance, sequence balance and z weights.
// The load is added to `counts`, if that is given.
double Forward(Layer& self, const Loan& loan, Tape& tape, const Array& x,
               const Array& y, const Array& ids, const Array& gates,
               const Flat<uint8_t>& mask, const Flat<int32_t>& token_ids,
               int64_t seed, const std::optional<std::array<double, 3>>& losses,
               const Dense<int64_t>& counts, const Extras& extras) {
  // In main memory, only the interpreter lock guards `counts`.
  std::vector<int64_t> load;
  const double loss = InStep(self, loan, [&](const Call& call) {
    const MoELayer& layer = call.layer();
    const bool routes_here = !ids.is_valid() && call.queue() == nullptr;
    const bool cached =
        tape.keeps_activations() || losses || counts.is_valid() || routes_here;
    Cache* cache = cached ? &tape.ForForward(call) : nullptr;
    Batch batch = WithSeed(
        WithExtras(call, call.BatchOf(Input(x), mask, token_ids), extras),
        seed);
    batch.recomputation = !counts.is_valid();
    const Tensor rows = WriteRows("y", Output(y));
    Check(ids.is_valid()
              ? layer.RunExperts(call.context(), batch.x,
                                 RoutingOf(call, ids, gates), rows, cache)
              : layer.Forward(call.context(), batch, rows, cache));
    if (routes_here) tape.routed.emplace(layer, *cache);
    if (counts.is_valid()) {
      if (call.queue() == nullptr) load.resize(counts.size());
      Check(
          AddLoad(call.context(), layer, *cache,
                  {load.empty() ? counts.data() : load.data(), counts.size()}));
    }
    return losses ? tape.Loss(call, {(*losses)[0], (*losses)[1], (*losses)[2]})
                  : 0;
  });
  for (size_t i = 0; i < load.size(); ++i)  // Observed sums may wrap around.
    counts.data()[i] += static_cast<uint64_t>(load[i]);
  return loss;
}

// Overwrites each of `results`, the gradients of parameters. `grad_gates` is
// given if the forward pass had gates, and only then.
void Backward(Layer& self, const Loan& loan, Tape& tape, const Array& grad_y,
              const Array& grad_x, const Dense<float>& grad_gates,
              float grad_loss,
              const std::map<std::string, nb::ndarray<nb::c_contig>>& results) {
  InStep(self, loan, [&](const Call& call) {
    const MoELayer& layer = call.layer();
    const Cache& cache = tape.ForBackward(call);
    Gradients gradients;
    std::vector<const Parameter*> tracked;
    for (const auto& [name, result] : results) {
      tracked.push_back(Take(layer.parameters().Find(name)));
      CheckShape(name, {result.shape_ptr(), result.ndim()},
                 tracked.back()->spec().shape);
      if (TypeOf(name, result.dtype()) == DType::kF32) {
        gradients.Track(*tracked.back(), static_cast<float*>(result.data()));
      } else {
        Check(gradients.TrackRounded(*tracked.back(),
                                     static_cast<BFloat16*>(result.data())));
      }
    }
    const ConstTensor from = ReadRows("grad_y", Input(grad_y), call.scratch());
    const Tensor to = WriteRows("grad_x", Output(grad_x));
    Check(grad_gates.is_valid()
              ? layer.BackwardExperts(call.context(), cache, from, to,
                                      {grad_gates.data(), grad_gates.size()},
                                      gradients)
              : layer.Backward(call.context(), cache, from, to, gradients,
                               tape.GradientOfLogits(call, grad_loss),
                               grad_loss));
    // Clears those that the pass did not reach.
    for (const Parameter* parameter : tracked)
      gradients.Of(*parameter, call.side());
  });
}

// Whether Backward can write the parameter's gradient in bf16.
bool RoundsGradient(const Layer& self, const std::string& name) {
  return Gradients::CanRound(*Take(self.layer().parameters().Find(name)));
}

// Returns the load's ratio.
double UpdateRouter(Layer& self, const Load& load) {
  return Take(LoadStatistics(load, load)
                  .UpdateRouter(Call(self, Call::kWrite).layer()));
}

}  // namespace

void BindPasses(nb::module_& module, nb::class_<Layer>& layer) {
  nb::class_<Tape>(module, "Tape")
      .def(nb::init<bool>())
      .def_prop_ro(
          "routed", [](const Tape& tape) { return tape.routed; },
          nb::rv_policy::move);
  nb::class_<Spares>(module, "Spares")
      .def(nb::init<>())
      .def("take", &Spares::Take);
  module.def("free_spare_tapes", Queue::FreeSpareCaches);
  module.def("allocate_with", AllocateWith);
  // A converted copy would be on no known stream, and would take the results.
  const auto given = nb::arg().noconvert();
  const auto optional = nb::arg().noconvert().none();
  layer
      .def("taped_forward", Forward, given, given, given, given, optional,
           optional, optional, optional, given, nb::arg().none(), optional,
           optional)
      .def("taped_backward", Backward, given, given, given, optional, optional,
           nb::arg(), given)
      .def("rounds_gradient", RoundsGradient)
      .def("update_router", UpdateRouter);
}

}  // namespace moe::python
