// A low-rank adapter for one matrix of each expert: W + B . A, which is never
// formed. Its factors are further grouped products on the experts' plan.

#ifndef EXPERTS_ADAPTER_H_
#define EXPERTS_ADAPTER_H_

#include <cstdint>
#include <optional>
#include <string_view>

#include "moe/plugin/expert.h"

namespace moe {

// The options that hold for each of an expert's adapters.
struct AdapterOptions {
  static AdapterOptions Read(Options& options);

  int64_t rank;
  Format format;
};

class Adapter {
 public:
  // Reads the option "<name>_lora_rank". With a rank above 0, adds
  // "<name>_lora_a" and "<name>_lora_b", which starts at zero.
  static std::optional<Adapter> Add(const Expert::Setup& setup,
                                    std::string_view name,
                                    const LinearShape& shape,
                                    const AdapterOptions& common);

  bool IsTracked(const Gradients& gradients) const {
    return gradients.Tracks(a_.weight) || gradients.Tracks(b_.weight);
  }
  // What the backend can sum in.
  DType SumType() const { return backend_->SumType(a_.weight->spec().format); }

  // For the matrix before the activation. Returns its Linear::addend, in
  // scratch memory.
  absl::StatusOr<ConstTensor> Project(Context& context, const Plan& plan,
                                      ConstTensor x, SavedTensors* saved) const;
  absl::Status ProjectBackward(Context& context, const Plan& plan,
                               ConstTensor x, const SavedTensors& saved,
                               ConstTensor grad_pre, Tensor grad_x,
                               Gradients& gradients) const;

  // For the matrix after it. The gradient returns the Linear::addend of that
  // matrix's own, in scratch memory.
  absl::Status ProjectAndSum(Context& context, const Plan& plan,
                             ConstTensor hidden, Tensor y,
                             SavedTensors* saved) const;
  absl::StatusOr<ConstTensor> ProjectAndSumBackward(Context& context,
                                                    const Plan& plan,
                                                    ConstTensor hidden,
                                                    const SavedTensors& saved,
                                                    ConstTensor grad_y,
                                                    Gradients& gradients) const;

 private:
  Adapter(const Backend& backend, Linear a, Linear b)
      : backend_(&backend), a_(a), b_(b) {}

  int64_t rank() const { return a_.weight->spec().rows(); }
  DType type() const {
    return backend_->ActivationType(a_.weight->spec().format);
  }

  // A . x[t] for each row: saved, or else in scratch memory.
  absl::StatusOr<ConstTensor> Narrow(Context& context, const Plan& plan,
                                     ConstTensor x, SavedTensors* saved) const;
  // w * rows[r], in scratch memory.
  ConstTensor Weighted(Context& context, const Plan& plan,
                       ConstTensor rows) const;

  const Backend* backend_;
  Linear a_;
  Linear b_;
};

}  // namespace moe

#endif  // EXPERTS_ADAPTER_H_
