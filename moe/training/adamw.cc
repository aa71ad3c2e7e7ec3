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
#include "moe/simd/rows.h"
#include "moe/training/adamw_kernel.h"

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

// In blocks of a fixed size, so that the threads cannot change the sum.
double SumOfSquares(Context& context, std::span<const float> values) {
  constexpr int64_t kBlock = 4096;
  const Arena::Scope scope(context.scratch());
  const int64_t size = std::ssize(values);
  const auto sums = context.scratch().Allocate<float>(CeilDiv(size, kBlock));
  context.ForRanges(
      std::ssize(sums), kBlock, [&](int64_t begin, int64_t end, int) {
        for (int64_t i = begin; i < end; ++i) {
          const std::span<const float> block =
              values.subspan(i * kBlock, std::min(kBlock, size - i * kBlock));
          sums[i] = Dot(DType::kF32, block.data(), block);
        }
      });
  double total = 0;
  for (const float sum : sums) total += sum;
  return total;
}

double SumOfSquaresOnDevice(Context& context, std::span<const float> values) {
  constexpr int64_t kShares = 1024;
  const Arena::Scope scope(context.scratch());
  const Arena::Scope host_scope(context.host().scratch());
  const auto sums = context.scratch().Allocate<double>(
      std::min(kShares, CeilDiv(std::ssize(values), kShares)));
  KernelsOf(context)->SumSquares(context, values, sums);
  const auto fetched =
      Download<double>(context, sums, context.host().scratch());
  return std::accumulate(fetched.begin(), fetched.end(), 0.0);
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
    if (!parameter_->LivesOnDevice()) return PrepareOnHost(context);
    PrepareOnDevice(SideOf(*parameter_, context));
    return absl::OkStatus();
  }));
  version_ = parameter_->version();
  return absl::OkStatus();
}

absl::Status AdamWState::PrepareOnHost(Context& context) {
  const ParameterSpec& spec = parameter_->spec();
  const AdamWArrays arrays = Arrays(nullptr);
  const int64_t group_size = spec.rows() * spec.cols();
  return context.TryTasks(spec.groups(), [&](int64_t group, int) {
    const int64_t first = group * group_size;
    if (steps_ == 0) {
      std::fill_n(arrays.first_moment + first, group_size, 0.0F);
      std::fill_n(arrays.second_moment + first, group_size, 0.0F);
    }
    if (has_master())
      parameter_->ReadFloats({group, 0, spec.rows()}, arrays.weights + first);
    return absl::OkStatus();
  });
}

void AdamWState::PrepareOnDevice(Context& context) {
  const AdamWArrays arrays = Arrays(nullptr);
  if (steps_ == 0) {
    for (float* moment : {arrays.first_moment, arrays.second_moment}) {
      FillWithZeros(context, {moment, 1, parameter_->spec().size()});
    }
  }
  if (has_master())
    KernelsOf(context)->Widen(context, *parameter_, arrays.weights);
}

absl::Status AdamWState::Step(Context& context, const AdamWOptions& options,
                              std::span<const float> gradient,
                              float gradient_scale) {
  const ParameterSpec& spec = parameter_->spec();
  const AdamWArrays arrays = Arrays(gradient.data());
  const AdamWStep step = Coefficients(options, ++steps_, gradient_scale);
  const auto update = [&](RowRange range, DType type, void* rows) {
    const int64_t first =
        (range.group * spec.rows() + range.first) * spec.cols();
    // Reading back the rows that are about to be written is as fast as keeping
    // a second copy of them.
    if (!has_master())
      parameter_->ReadEncoded(range, static_cast<uint32_t*>(rows));
    float* weights =
        has_master() ? arrays.weights + first : static_cast<float*>(rows);
    ApplyAdamW(step,
               {&gradient[first], weights, arrays.first_moment + first,
                arrays.second_moment + first},
               range.count * spec.cols(), type, rows);
    return absl::OkStatus();
  };
  if (parameter_->LivesOnDevice()) {
    Context& device = SideOf(*parameter_, context);
    KernelsOf(device)->StepAdamW(device, step, arrays, *parameter_);
    version_ = parameter_->version();
    return absl::OkStatus();
  }
  // Rows of bf16 with no padding are stored by the update's own loop, as are
  // rows of f32. The others are encoded from f32 while they are in cache.
  if (spec.format.type == Format::Type::kBF16 && spec.cols() % 2 == 0) {
    MOE_RETURN_IF_ERROR(parameter_->WriteEncoded(
        context, [&](RowRange range, uint32_t* words, int /*worker*/) {
          return update(range, DType::kBF16, words);
        }));
  } else {
    MOE_RETURN_IF_ERROR(parameter_->WriteFloats(
        context, [&](RowRange range, float* values, int /*worker*/) {
          return update(range, DType::kF32, values);
        }));
  }
  version_ = parameter_->version();
  return absl::OkStatus();
}

absl::StatusOr<AdamW> AdamW::Create(ParameterSet& parameters,
                                    std::span<const std::string> frozen) {
  MOE_RETURN_IF_ERROR(CheckFrozenNames(parameters, frozen));
  AdamW optimizer;
  optimizer.partition_ = parameters.partition();
  for (int64_t i = 0; i < parameters.size(); ++i) {
    const ParameterSpec& spec = parameters[i].spec();
    if (!spec.trainable ||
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

void AdamW::ZeroGradients() {
  gradients_.Zero();
  gradient_scale_ = 1;
}

std::span<float> AdamW::GradientOf(const AdamWState& state, Context& context) {
  return gradients_.Of(state.parameter(), SideOf(state.parameter(), context));
}

double AdamW::SquaresOf(const AdamWState& state, Context& context) {
  Context& side = SideOf(state.parameter(), context);
  const std::span<const float> gradient = GradientOf(state, side);
  return side.device() == nullptr ? SumOfSquares(side, gradient)
                                  : SumOfSquaresOnDevice(side, gradient);
}

absl::StatusOr<double> AdamW::SquaredGradientNorm(Context& context) {
  double copied = 0;
  double held = 0;
  for (const AdamWState& state : states_) {
    (state.parameter().spec().held.empty() ? copied : held) +=
        SquaresOf(state, context);
  }
  MOE_RETURN_IF_ERROR(
      SumOverRanks(RanksOf(partition_), "the gradient's norm", {&held, 1}));
  return (copied + held) * gradient_scale_ * gradient_scale_;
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
      MOE_RETURN_IF_ERROR(state.Prepare(context));
      GradientOf(state, context);
    }
    return absl::OkStatus();
  });
}

absl::Status AdamW::Step(Context& context, const AdamWOptions& options) {
  absl::Status ready = Prepare(context, options);
  if (Ranks* ranks = RanksOf(partition_))
    ready = ready.ok() ? ranks->Meet({"the optimizer's step"})
                       : ranks->Report(ready);
  MOE_RETURN_IF_ERROR(ready);
  return CatchFailures([&] {
    for (AdamWState& state : states_) {
      MOE_RETURN_IF_ERROR(state.Step(context, options,
                                     GradientOf(state, context),
                                     static_cast<float>(gradient_scale_)));
    }
    ZeroGradients();
    return absl::OkStatus();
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
  if (!std::isfinite(norm)) {
    return absl::OutOfRangeError("the gradient's norm is not finite");
  }
  constexpr double kPyTorchGuard = 1e-6;
  const double factor = std::min(1.0, max_norm / (norm + kPyTorchGuard));
  for (AdamW* optimizer : optimizers) optimizer->ScaleGradients(factor);
  return norm;
}

}  // namespace moe
