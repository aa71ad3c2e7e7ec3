#include "moe/training/adamw.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "moe/base/memory.h"
#include "moe/base/names.h"
#include "moe/base/status.h"
#include "moe/device/kernels.h"
#include "moe/device/transfer.h"
#include "moe/parallel/partition.h"

namespace moe {
namespace {

// A step walks the gradient and the arrays side by side. Each array
// starts this many floats further into a page than the last, so that they do
// not compete for the same cache sets.
constexpr int64_t kStagger = 272;
constexpr int64_t kFloatsPerPage = 1024;

int64_t ArrayOffset(int64_t size, int array) {
  return array * RoundUp(size, kFloatsPerPage) + (array + 1) * kStagger;
}

AdamWStep Coefficients(const AdamWOptions& options, int64_t step,
                       float gradient_scale) {
  const double correction1 = 1 - std::pow(options.beta1, step);
  const double root_correction2 = std::sqrt(1 - std::pow(options.beta2, step));
  const auto narrow = [](double value) { return static_cast<float>(value); };
  return {
      .gradient_scale = gradient_scale,
      .beta1 = narrow(options.beta1),
      .one_minus_beta1 = narrow(1 - options.beta1),
      .beta2 = narrow(options.beta2),
      .one_minus_beta2 = narrow(1 - options.beta2),
      .decay = narrow(1 - options.learning_rate * options.weight_decay),
      .step_size =
          narrow(options.learning_rate * root_correction2 / correction1),
      // An epsilon that rounds to 0 would make 0 / 0 of an idle expert.
      .epsilon = std::max(narrow(options.epsilon * root_correction2),
                          std::numeric_limits<float>::min()),
  };
}

bool Covers(std::string_view prefix, std::string_view name) {
  return name.starts_with(prefix) &&
         (name.size() == prefix.size() || name[prefix.size()] == '.');
}

absl::Status CheckFrozenNames(const ParameterSet& parameters,
                              std::span<const std::string> frozen) {
  const std::vector<std::string> names = parameters.TrainableNames();
  for (const std::string& prefix : frozen) {
    if (std::ranges::none_of(names, [&](const std::string& name) {
          return Covers(prefix, name);
        })) {
      return Invalid("cannot freeze ", UnknownName("parameter", prefix, names));
    }
  }
  return absl::OkStatus();
}

double SumOfSquares(Context& context, std::span<const float> values) {
  const Arena::Scope scope(context.scratch());
  const Arena::Scope host_scope(context.host().scratch());
  const auto sums = context.scratch().Allocate<double>(
      CeilDiv(std::ssize(values), DeviceKernels::kSquaresPerSum));
  KernelsOf(context)->SumSquares(context, values, sums);
  const auto fetched =
      Download<double>(context, sums, context.host().scratch());
  return std::accumulate(fetched.begin(), fetched.end(), 0.0);
}

double ClipFactor(double norm, double max_norm) {
  constexpr double kPyTorchGuard = 1e-6;
  return std::min(1.0, max_norm / (norm + kPyTorchGuard));
}

// The context of the side on which the parameter is stepped.
Context& SideOf(const Parameter& parameter, Context& context) {
  return context.On(parameter.LivesOnDevice() ? parameter.device() : nullptr);
}

}  // namespace

absl::Status AdamWOptions::Check() const {
  for (const auto& [name, value] : {std::pair("learning_rate", learning_rate),
                                    std::pair("weight_decay", weight_decay)}) {
    if (!std::isfinite(value) || value < 0) {
      return Invalid(name, " is ", value,
                     ", but must be finite and at least 0");
    }
  }
  for (const auto& [name, value] :
       {std::pair("beta1", beta1), std::pair("beta2", beta2)}) {
    if (std::isnan(value) || value < 0 || value >= 1) {
      return Invalid(name, " is ", value,
                     ", but must be at least 0 and below 1");
    }
  }
  if (!std::isfinite(epsilon) || epsilon <= 0) {
    return Invalid("epsilon is ", epsilon, ", but must be finite and above 0");
  }
  return absl::OkStatus();
}

AdamWArrays AdamWState::Arrays(const float* gradient) const {
  auto* all = static_cast<float*>(
      arrays_->On(parameter_->LivesOnDevice() ? Side::kDevice : Side::kHost,
                  Mirror::Use::kUpdate));
  const int64_t size = parameter_->spec().size();
  return {gradient,
          has_master() ? all + ArrayOffset(size, kMasterWeights) : nullptr,
          all + ArrayOffset(size, kFirstMoment),
          all + ArrayOffset(size, kSecondMoment)};
}

std::span<float> AdamWState::View(Array array, Mirror::Use use) const {
  if (version_ < 0 || (array == kMasterWeights && !has_master())) return {};
  const int64_t size = parameter_->spec().size();
  return {static_cast<float*>(arrays_->On(Side::kHost, use)) +
              ArrayOffset(size, array),
          static_cast<size_t>(size)};
}

int64_t AdamWState::BytesToCome() const {
  if (arrays_ != nullptr) return 0;
  const Array end = has_master() ? kArrays : kMasterWeights;
  return ArrayOffset(parameter_->spec().size(), end) * SizeOf(DType::kF32);
}

absl::Status AdamWState::Prepare(Context& context) {
  if (version_ == parameter_->version()) return absl::OkStatus();
  MOE_RETURN_IF_ERROR(CatchFailures([&] {
    if (arrays_ == nullptr)
      arrays_ = std::make_unique<Mirror>(BytesToCome(), parameter_->device());
    Context& side = SideOf(*parameter_, context);
    const AdamWArrays arrays = Arrays(nullptr);
    const ParameterSpec& spec = parameter_->spec();
    for (float* moment : {arrays.first_moment, arrays.second_moment}) {
      if (steps_ == 0)
        FillWithZeros(side, {moment, spec.groups() * spec.rows(), spec.cols()});
    }
    if (has_master()) KernelsOf(side)->Widen(side, *parameter_, arrays.weights);
    return absl::OkStatus();
  }));
  version_ = parameter_->version();
  return absl::OkStatus();
}

void AdamWState::Step(Context& context, const AdamWOptions& options,
                      std::span<const float> gradient, float gradient_scale) {
  Context& side = SideOf(*parameter_, context);
  KernelsOf(side)->StepAdamW(side,
                             Coefficients(options, ++steps_, gradient_scale),
                             Arrays(gradient.data()), *parameter_);
  version_ = parameter_->version();
}

absl::StatusOr<AdamW> AdamW::Create(ParameterSet& parameters,
                                    std::span<const std::string> frozen) {
  MOE_RETURN_IF_ERROR(CheckFrozenNames(parameters, frozen));
  AdamW optimizer;
  optimizer.partition_ = parameters.partition();
  for (int64_t i = 0; i < parameters.size(); ++i) {
    const ParameterSpec& spec = parameters[i].spec();
    if (!spec.trainable || spec.frozen ||
        std::ranges::any_of(frozen, [&](const std::string& prefix) {
          return Covers(prefix, spec.name);
        })) {
      continue;
    }
    if (spec.format.quantized()) {
      return Invalid("cannot train ", spec.name, ", whose weights are ",
                     spec.format.name(),
                     ": freeze it, or use f32 or bf16 weights");
    }
    optimizer.gradients_.Track(parameters[i]);
    optimizer.states_.emplace_back(parameters[i]);
  }
  return optimizer;
}

void AdamW::InheritState(AdamW previous) {
  for (AdamWState& state : states_) {
    for (AdamWState& old : previous.states_) {
      if (&old.parameter() == &state.parameter()) state = std::move(old);
    }
  }
}

Gradients& AdamW::gradients() {
  if (gradient_scale_ == 1) return gradients_;
  const auto scale = static_cast<float>(std::exchange(gradient_scale_, 1));
  for (const AdamWState& state : states_) {
    for (float& value : gradients_.Of(state.parameter())) value *= scale;
  }
  return gradients_;
}

void AdamW::ZeroGradients() {
  gradients_.Zero();
  gradient_scale_ = 1;
}

std::span<float> AdamW::GradientOf(const AdamWState& state, Context& context) {
  return gradients_.Of(state.parameter(), SideOf(state.parameter(), context));
}

absl::StatusOr<double> AdamW::SquaredGradientNorm(Context& context) {
  Ranks* ranks = RanksOf(partition_);
  std::vector<double> squares;
  for (const AdamWState& state : states_) {
    const double own = SumOfSquares(SideOf(state.parameter(), context),
                                    GradientOf(state, context));
    // A parameter that all ranks have counts once, but any may find it ruined.
    const bool counts = ranks == nullptr || ranks->rank() == 0 ||
                        !state.parameter().spec().held.empty();
    squares.push_back(counts || !std::isfinite(own) ? own : 0);
  }
  MOE_RETURN_IF_ERROR(SumOverRanks(ranks, "the gradient's norm", squares));
  double sum = 0;
  for (size_t i = 0; i < squares.size(); ++i) {
    sum += squares[i] * gradient_scale_ * gradient_scale_;
    if (std::isfinite(sum)) continue;
    return absl::OutOfRangeError(
        absl::StrCat("the gradient's norm is not finite, at ",
                     states_[i].parameter().spec().name));
  }
  return sum;
}

absl::Status AdamW::CheckRoom() const {
  int64_t bytes = 0;
  for (const AdamWState& state : states_) {
    if (!state.parameter().LivesOnDevice()) bytes += state.BytesToCome();
  }
  return CheckMemory("the optimizer", static_cast<double>(bytes));
}

absl::Status AdamW::Prepare(Context& context, const AdamWOptions& options) {
  MOE_RETURN_IF_ERROR(options.Check());
  return CatchFailures([&] {
    if (!states_.empty() &&
        context.On(states_.front().parameter().device()).Capturing()) {
      return absl::FailedPreconditionError(
          "a step cannot be captured in a graph, which would repeat its "
          "learning rate and its bias correction");
    }
    MOE_RETURN_IF_ERROR(CheckRoom());
    for (AdamWState& state : states_) {
      if (!state.parameter().has_values()) {
        return absl::FailedPreconditionError(
            absl::StrCat(state.parameter().spec().name, " has no values"));
      }
      MOE_RETURN_IF_ERROR(state.Prepare(context));
      if (GradientOf(state, context).empty()) {
        return Invalid("AdamW needs the gradient of ",
                       state.parameter().spec().name, " in f32");
      }
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<double> AdamW::ClipAndStep(Context& context,
                                          const AdamWOptions& options,
                                          double max_norm) {
  absl::Status ready = Prepare(context, options);
  if (Ranks* ranks = RanksOf(partition_))
    ready = ready.ok() ? ranks->Meet({"the optimizer's step"})
                       : ranks->Report(ready);
  MOE_RETURN_IF_ERROR(ready);
  return CatchFailures([&]() -> absl::StatusOr<double> {
    const absl::StatusOr<double> squares = SquaredGradientNorm(context);
    if (absl::IsOutOfRange(squares.status())) {
      ZeroGradients();  // Or they would ruin every later step.
      return Within("the step was skipped", squares.status());
    }
    MOE_RETURN_IF_ERROR(squares.status());
    const double norm = std::sqrt(*squares);
    if (max_norm > 0) ScaleGradients(ClipFactor(norm, max_norm));
    for (AdamWState& state : states_) {
      state.Step(context, options, GradientOf(state, context),
                 static_cast<float>(gradient_scale_));
    }
    ZeroGradients();
    return norm;
  });
}

absl::StatusOr<double> ClipByGlobalNorm(Context& context,
                                        std::span<AdamW* const> optimizers,
                                        double max_norm) {
  if (std::isnan(max_norm) || max_norm <= 0) {
    return Invalid("the largest gradient norm is ", max_norm,
                   ", but must be above 0");
  }
  double squares = 0;
  MOE_RETURN_IF_ERROR(CatchFailures([&] {
    for (AdamW* optimizer : optimizers) {
      MOE_ASSIGN_OR_RETURN(const double part,
                           optimizer->SquaredGradientNorm(context));
      squares += part;
    }
    return absl::OkStatus();
  }));
  const double norm = std::sqrt(squares);
  for (AdamW* optimizer : optimizers)
    optimizer->ScaleGradients(ClipFactor(norm, max_norm));
  return norm;
}

}  // namespace moe
