#include "moe/device/kernels.h"

#include <cstdint>
#include <span>

#include "absl/base/no_destructor.h"
#include "moe/device/accelerator.h"
#include "moe/device/host_kernels.h"
#include "moe/device/transfer.h"

namespace moe {
namespace {

// Copies of a kernel's arguments in main memory, for as long as it lives.
class HostTrip {
 public:
  explicit HostTrip(Context& context)
      : context_(context), scope_(context.host().scratch()) {}

  Context& host() const { return context_.host(); }
  const DeviceKernels& kernels() const { return *KernelsOf(host()); }

  template <typename T>
  std::span<const T> In(std::span<const T> values) const {
    return Download(context_, values, host().scratch());
  }
  TopKRule In(TopKRule rule) const {
    rule.logits = Download(context_, rule.logits, host().scratch());
    rule.selection_bias = In(rule.selection_bias);
    rule.expert_scale = In(rule.expert_scale);
    return rule;
  }

  // These give a copy to change, which Out then sends back.
  template <typename T>
  std::span<T> InOut(std::span<T> values) const {
    const std::span<T> copy = host().scratch().Allocate<T>(std::ssize(values));
    Out(values, copy);
    return copy;
  }
  Tensor InOut(Tensor tensor) const {
    if (!tensor.present()) return {};
    const Tensor copy =
        host().scratch().AllocateTensor(tensor.type, tensor.rows, tensor.cols);
    Out(tensor, copy);
    return copy;
  }

  template <typename T>
  void Out(std::span<T> from, std::span<T> to) const {
    context_.stream()->Copy(from.data(), to.data(), to.size_bytes());
  }
  void Out(Tensor from, Tensor to) const { context_.stream()->Copy(from, to); }

 private:
  Context& context_;
  Arena::Scope scope_;
};

}  // namespace

const DeviceKernels* KernelsOf(const Context& context) {
  static const absl::NoDestructor<HostKernels> host;
  if (context.device() == nullptr) return host.get();
  return &static_cast<const Accelerator*>(context.device())->kernels();
}

void DeviceKernels::FillWithZeros(const Context& context, Tensor tensor) const {
  context.stream()->FillWithZeros(tensor);
}

void DeviceKernels::Route(Context& context, const TopKRule& rule,
                          std::span<int32_t> experts,
                          std::span<float> weights) const {
  const HostTrip trip(context);
  const std::span<int32_t> chosen = trip.InOut(experts);
  const std::span<float> weighed = trip.InOut(weights);
  trip.kernels().Route(trip.host(), trip.In(rule), chosen, weighed);
  trip.Out(chosen, experts);
  trip.Out(weighed, weights);
}

void DeviceKernels::RouteBackward(Context& context, const TopKRule& rule,
                                  std::span<const int32_t> experts,
                                  std::span<const float> grad_weights,
                                  Tensor grad_logits,
                                  Tensor grad_scales) const {
  const HostTrip trip(context);
  const Tensor by_logit = trip.InOut(grad_logits);
  const Tensor by_scale = trip.InOut(grad_scales);
  trip.kernels().RouteBackward(trip.host(), trip.In(rule), trip.In(experts),
                               trip.In(grad_weights), by_logit, by_scale);
  trip.Out(by_logit, grad_logits);
  trip.Out(by_scale, grad_scales);
}

Plan DeviceKernels::Sort(Context& context, const SlotRouting& routing,
                         int64_t expert_count, Arena& keep) const {
  const HostTrip trip(context);
  const SlotRouting near = {routing.slots, trip.In(routing.experts),
                            trip.In(routing.weights)};
  return Upload(context,
                trip.kernels().Sort(trip.host(), near, expert_count,
                                    trip.host().scratch()),
                keep);
}

void DeviceKernels::CountLoad(Context& context, std::span<const int32_t> ids,
                              int64_t tokens, std::span<int64_t> counts,
                              int64_t* total) const {
  const HostTrip trip(context);
  const std::span<int64_t> new_counts = trip.InOut(counts);
  const std::span<int64_t> new_total = trip.InOut(std::span(total, 1));
  trip.kernels().CountLoad(trip.host(), trip.In(ids), tokens, new_counts,
                           new_total.data());
  trip.Out(new_counts, counts);
  trip.Out(new_total, std::span(total, 1));
}

}  // namespace moe
