// Parameters and passes on CUDA arrays, which are contiguous. A call queues its
// work on the caller's stream, and does not wait unless it needs the host.

#include <algorithm>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "moe/base/status.h"
#include "moe/device/kernels.h"
#include "moe/device/transfer.h"
#include "moe/simd/rows.h"
#include "nanobind/stl/map.h"
#include "nanobind/stl/optional.h"
#include "nanobind/stl/set.h"
#include "nanobind/stl/string.h"
#include "nanobind/stl/vector.h"
#include "python/binding/losses.h"
#include "python/binding/queue.h"

namespace moe::python {
namespace {

template <typename... Type>
using OnGpu = nb::ndarray<Type..., nb::c_contig, nb::device::cuda>;
using Named = std::map<std::string, OnGpu<>>;

// [..., cols] as a matrix. Absent for `None`.
Tensor RowsOf(std::string_view name, const OnGpu<>& array) {
  if (!array.is_valid()) return {};
  if (array.ndim() == 0) Check(Invalid(name, " is a scalar"));
  const int64_t cols = array.shape_ptr()[array.ndim() - 1];
  const auto size = static_cast<int64_t>(array.size());
  return {array.data(), TypeOf(name, array.dtype()),
          cols == 0 ? 0 : size / cols, cols, cols};
}

Tensor RowsFor(const ParameterSpec& spec, const OnGpu<>& values) {
  CheckShape(spec.name, {values.shape_ptr(), values.ndim()}, spec.shape);
  return RowsOf(spec.name, values);
}

Queue& QueueOf(const Layer& layer, uintptr_t stream) {
  if (layer.layer().device() == nullptr) {
    Check(Invalid("the backend \"", layer.layer().config().backend.type,
                  "\" works in main memory, and takes no CUDA tensors"));
  }
  return Queue::Of(*layer.layer().device(), stream);
}

Context& DeviceSide(const Call& call) {
  return call.context().On(call.layer().device());
}

enum class Written : uint8_t { kNot, kCopied, kLent };

// Only the host can round to a quantised format, and it reads the buffers and
// the experts' scales for a router that decides there.
Written WriteOnDevice(Context& side, Parameter& parameter, ConstTensor values,
                      bool may_lend) {
  const ParameterSpec& spec = parameter.spec();
  if (!side.DeviceHolds(values.data))
    Check(Invalid(spec.name, " is not on the layer's GPU"));
  const DeviceKernels& kernels = *KernelsOf(side);
  if (parameter.LivesOnDevice()) {
    if (spec.format.quantized()) return Written::kNot;
    if (may_lend && kernels.Lend(values, parameter)) return Written::kLent;
    kernels.Assign(side, values, parameter);
    return Written::kCopied;
  }
  if (!spec.trainable || spec.name.ends_with(".expert_scale") ||
      parameter.version() == 0) {
    return Written::kNot;
  }
  const float* held =
      static_cast<const HostParameter&>(parameter).values(side).data();
  kernels.CopyRows(side, values, {},
                   {const_cast<float*>(held), values.rows, values.cols});
  return Written::kCopied;
}

Written Write(Layer& self, uintptr_t stream, const std::string& name,
              const OnGpu<>& values, bool may_lend) {
  const Call call(self, Call::kWrite, QueueOf(self, stream));
  Parameter& parameter = *Take(call.layer().parameters().Find(name));
  return WriteOnDevice(DeviceSide(call), parameter,
                       RowsFor(parameter.spec(), values), may_lend);
}

absl::Status WriteThroughHost(Context& side, Parameter& parameter,
                              ConstTensor values) {
  const Arena::Scope scope(side.host().scratch());
  const ConstTensor rows = Download(side, values, side.host().scratch());
  return parameter.WriteFloats(side.host(), [&](RowRange range, float* floats,
                                                int /*worker*/) {
    const int64_t first = range.group * parameter.spec().rows() + range.first;
    for (int64_t i = 0; i < range.count; ++i) {
      ConvertRow(rows.type, rows.At(first + i), DType::kF32,
                 floats + i * rows.cols, rows.cols);
    }
    return absl::OkStatus();
  });
}

// On the thread's current GPU. Parameters that `values` lacks get their seeded
// initial values.
Layer Create(uintptr_t stream, const std::string& config_text,
             const Named& values, const std::set<std::string>& may_lend,
             const std::optional<Parallelism>& parallelism) {
  const LayerConfig config = Take(LayerConfig::FromText(config_text));
  const auto initialize = [&](Context& context, Parameter& parameter) {
    const ParameterSpec& spec = parameter.spec();
    if (parameter.device() == nullptr)
      return Invalid("a backend in main memory takes no CUDA tensors");
    if (!values.contains(spec.name))
      return parameter.Initialize(context, RandomKey(config.seed));
    context.set_stream(Queue::Handle(stream));
    Context& side = context.On(parameter.device());
    const Tensor rows = RowsFor(spec, values.at(spec.name));
    if (WriteOnDevice(side, parameter, rows, may_lend.contains(spec.name)) ==
        Written::kNot) {
      return WriteThroughHost(side, parameter, rows);
    }
    side.stream()->Wait();  // The first call may come on another stream.
    return absl::OkStatus();
  };
  return Layer(Take(MoELayer::Create(config, initialize,
                                     parallelism.value_or(Parallelism()))));
}

// The record of one forward pass. Its memory goes back to its stream, for the
// next pass there, unless a graph or another stream may still use it.
class GpuTape {
 public:
  explicit GpuTape(bool activations)
      : keep_(activations ? Cache::Keep::kActivations : Cache::Keep::kRouting) {
  }
  GpuTape(const GpuTape&) = delete;
  GpuTape& operator=(const GpuTape&) = delete;
  ~GpuTape() {
    if (home_ != nullptr) home_->GiveBack(keep_, std::move(cache_));
  }

  bool keeps_activations() const { return keep_ == Cache::Keep::kActivations; }
  std::vector<float>& grad_logits() { return grad_logits_; }

  Cache& ForForward(const Call& call, Queue& queue) {
    if (cache_ != nullptr) Check(Invalid("a tape records only one pass"));
    if (DeviceSide(call).Capturing()) {
      cache_ = std::make_unique<Cache>(keep_);
    } else {
      cache_ = queue.TakeCache(keep_);
      home_ = &queue;
    }
    return *cache_;
  }

  const Cache& ForBackward(const Call& call, const Queue& queue) {
    if (cache_ == nullptr) Check(Invalid("the tape has recorded no pass"));
    if (&queue != home_ || DeviceSide(call).Capturing()) home_ = nullptr;
    return *cache_;
  }

 private:
  Cache::Keep keep_;
  std::unique_ptr<Cache> cache_;
  Queue* home_ = nullptr;
  std::vector<float> grad_logits_;
};

// `counts` has a count for each expert, then that of the tokens.
void CountLoad(const Call& call, const SlotRouting& routing,
               const OnGpu<int64_t>& counts) {
  const int64_t experts = call.layer().routed_experts();
  CheckShape("the load", {counts.shape_ptr(), counts.ndim()}, {{experts + 1}});
  Context& side = DeviceSide(call);
  KernelsOf(side)->CountLoad(
      side, routing.experts, std::ssize(routing.experts) / routing.slots,
      std::span(counts.data(), experts), counts.data() + experts);
}

// Returns the auxiliary loss. The load is added to `counts` if it stays on the
// GPU, and otherwise to `statistics`; give both or neither.
double Forward(Layer& self, uintptr_t stream, const OnGpu<>& x,
               const OnGpu<>& y, const Flat<uint8_t>& mask,
               const Flat<int32_t>& token_ids, int64_t seed,
               const std::vector<double>& loss_weights, GpuTape& tape,
               const OnGpu<int64_t>& counts, LoadStatistics* statistics) {
  const AuxiliaryWeights weights = LossWeights(loss_weights);
  Queue& queue = QueueOf(self, stream);
  std::optional<Load> load;
  double loss = 0;
  {
    const Call call(self, Call::kRead, queue);
    const Batch batch =
        WithSeed(call.BatchOf(RowsOf("the input", x), {x.shape_ptr(), x.ndim()},
                              mask, token_ids),
                 seed);
    const bool cached =
        tape.keeps_activations() || statistics != nullptr || weights.any();
    Cache* cache = cached ? &tape.ForForward(call, queue) : nullptr;
    Check(call.layer().Forward(call.context(), batch, RowsOf("y", y), cache));
    if (statistics != nullptr) {
      if (cache->device_routing().slots > 0 &&
          call.layer().partition() == nullptr) {
        CountLoad(call, cache->device_routing(), counts);
      } else {
        load = Take(Load::OfAllRanks(call.layer(), *cache));
      }
    }
    if (weights.any()) {
      if (DeviceSide(call).Capturing()) {
        Check(absl::FailedPreconditionError(
            "auxiliary losses are computed on the host, and cannot be "
            "captured in a CUDA graph"));
      }
      loss = AuxiliaryLoss(
          call, *cache, weights,
          tape.keeps_activations() ? &tape.grad_logits() : nullptr);
    }
  }
  if (load) statistics->Add(*load);
  return loss;
}

void RunExperts(Layer& self, uintptr_t stream, const OnGpu<>& x,
                const OnGpu<>& y, const OnGpu<int32_t>& ids,
                const OnGpu<float>& weights, GpuTape& tape,
                const OnGpu<int64_t>& counts) {
  if (ids.ndim() != 2 || weights.ndim() != 2 ||
      ids.shape(1) != weights.shape(1)) {
    Check(Invalid("the experts' ids and weights must both be [T, K]"));
  }
  const SlotRouting routing = {ids.shape_ptr()[1],
                               {ids.data(), ids.size()},
                               {weights.data(), weights.size()}};
  Queue& queue = QueueOf(self, stream);
  const Call call(self, Call::kRead, queue);
  Check(call.layer().RunExperts(
      call.context(), RowsOf("the input", x), routing, RowsOf("y", y),
      tape.keeps_activations() ? &tape.ForForward(call, queue) : nullptr));
  if (counts.is_valid()) CountLoad(call, routing, counts);
}

// Overwrites each of `results`, which are f32. `grad_weights` is given for a
// pass of RunExperts, and only then.
void Backward(Layer& self, uintptr_t stream, GpuTape& tape,
              const OnGpu<>& grad_y, const OnGpu<>& grad_x,
              const OnGpu<float>& grad_weights, float grad_loss,
              const Named& results) {
  Queue& queue = QueueOf(self, stream);
  const Call call(self, Call::kRead, queue);
  const MoELayer& layer = call.layer();
  const Cache& cache = tape.ForBackward(call, queue);
  Gradients gradients;
  std::vector<const Parameter*> tracked;
  for (const auto& [name, result] : results) {
    tracked.push_back(Take(layer.parameters().Find(name)));
    const Tensor rows = RowsFor(tracked.back()->spec(), result);
    if (rows.type != DType::kF32) Check(Invalid("a gradient must be float32"));
    gradients.Track(*tracked.back(), rows.Row(0));
  }
  const Tensor from = RowsOf("grad_y", grad_y);
  const Tensor to = RowsOf("grad_x", grad_x);
  Check(grad_weights.is_valid()
            ? layer.BackwardExperts(call.context(), cache, from, to,
                                    {grad_weights.data(), grad_weights.size()},
                                    gradients)
            : layer.Backward(
                  call.context(), cache, from, to, gradients,
                  ScaledGradient(call, tape.grad_logits(), grad_loss)));
  // Clears those that the pass did not reach.
  for (const Parameter* parameter : tracked)
    gradients.Of(*parameter, DeviceSide(call));
}

}  // namespace

void BindGpu(nb::module_& module, nb::class_<Layer>& layer) {
  nb::register_exception_translator([](const std::exception_ptr& error, void*) {
    try {
      std::rethrow_exception(error);
    } catch (const DeviceFailure& failure) {
      Raise({failure.code, failure.message});
    }
  });
  nb::enum_<Written>(module, "Written")
      .value("NOT", Written::kNot)
      .value("COPIED", Written::kCopied)
      .value("LENT", Written::kLent);
  nb::class_<GpuTape>(module, "GpuTape").def(nb::init<bool>());
  module.def("free_spare_tapes", Queue::FreeSpareCaches);
  // A converted copy would be on no known stream, and would take the results.
  const auto given = nb::arg().noconvert();
  const auto optional = nb::arg().noconvert().none();
  layer
      .def_static("gpu_create", Create, given, given, given, given,
                  nb::arg().none(), nb::call_guard<nb::gil_scoped_release>())
      .def("gpu_write", Write, given, given, given, given)
      .def("gpu_forward", Forward, given, given, given, optional, optional,
           given, nb::arg(), given, optional, optional)
      .def("gpu_experts", RunExperts, given, given, given, given, given, given,
           optional)
      .def("gpu_backward", Backward, given, given, given, optional, optional,
           nb::arg(), given);
}

}  // namespace moe::python
