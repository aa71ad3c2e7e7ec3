#include "tools/bench/device_ceilings.h"

#include <algorithm>
#include <cstdint>
#include <span>

#include "moe/base/status.h"
#include "moe/device/kernels.h"
#include "moe/device/transfer.h"
#include "moe/plugin/backend.h"
#include "tools/bench/stopwatch.h"

namespace moe::bench {
namespace {

// An H100 reaches the largest sizes first.
constexpr double kLongJobSeconds = 2e-3;
constexpr int64_t kLargestProduct = 8192;

void ThrowIfError(const absl::Status& status) {
  if (!status.ok()) throw DeviceFailure(status);
}

}  // namespace

DeviceCeilings::DeviceCeilings(Context& context, const MoELayer& layer)
    : context_(context.On(layer.device())),
      backend_(NewBackend(layer.config().backend).value()),
      type_(backend_->ActivationType(layer.config().experts.weights)) {
  // The faster of two, since the first may have to load a kernel.
  const auto is_short = [&](void (DeviceCeilings::*job)()) {
    const double first = Time(job);
    return std::min(first, Time(job)) < kLongJobSeconds;
  };
  for (int64_t bytes = 1 << 16; bytes <= kBeyondCaches; bytes *= 4) {
    SizeMemory(bytes);
    if (!is_short(&DeviceCeilings::Read)) break;
  }
  for (int64_t size = 64; size <= kLargestProduct; size *= 2) {
    SizeProduct(size);
    if (!is_short(&DeviceCeilings::Multiply)) break;
  }
}

void DeviceCeilings::SizeMemory(int64_t bytes) {
  from_ = Buffer(bytes, context_.device());
  to_ = Buffer(bytes, context_.device());
  FillWithZeros(context_, {from_.As<float>(), 1, bytes / SizeOf(DType::kF32)});
}

// Zeros would draw less power, and so run at a higher clock.
void DeviceCeilings::SizeProduct(int64_t size) {
  matrix_ = ParameterSet();
  Parameter& matrix = *matrix_.Add(backend_->NewMatrix(
      {.name = "ceiling",
       .shape = {size, size},
       .format =
           Format::Of(type_ == DType::kF32 ? Scalar::kF32 : Scalar::kBF16),
       .initial_deviation = 1}));
  matrix_.PlaceOn(context_.device());
  ThrowIfError(matrix.Initialize(context_.host(), RandomKey(1)));
  inputs_ = Buffer(size * size * SizeOf(type_), context_.device());
  outputs_ = Buffer(inputs_.bytes(), context_.device());
  const Arena::Scope scope(context_.scratch());
  const auto values = context_.scratch().Allocate<float>(size * size);
  KernelsOf(context_)->Widen(context_, matrix, values.data());
  CopyTensor(context_, {values.data(), size, size},
             {inputs_.As<void>(), type_, size, size, size});
}

void DeviceCeilings::Copy() {
  context_.stream()->Copy(from_.As<void>(), to_.As<void>(), from_.bytes());
}

void DeviceCeilings::Read() {
  constexpr int64_t kValuesPerSum = 1 << 14;
  const int64_t count = from_.bytes() / SizeOf(DType::kF32);
  KernelsOf(context_)->SumSquares(
      context_, std::span(from_.As<float>(), count),
      std::span(to_.As<double>(), count / kValuesPerSum));
}

void DeviceCeilings::Multiply() {
  const Arena::Scope scope(context_.scratch());
  const int64_t size = matrix_[0].spec().rows();
  ThrowIfError(backend_->Project(
      context_, Plan::Dense(size, context_.scratch()),
      {inputs_.As<void>(), type_, size, size, size}, {&matrix_[0]}, {},
      {outputs_.As<void>(), type_, size, size, size}, {}));
}

double DeviceCeilings::Time(void (DeviceCeilings::*job)()) {
  constexpr int kJobs = 4;  // Hides the time to start one and to wait.
  context_.stream()->Wait();
  const Stopwatch stopwatch;
  for (int i = 0; i < kJobs; ++i) (this->*job)();
  context_.stream()->Wait();
  return stopwatch.Seconds() / kJobs;
}

double DeviceCeilings::SampleBandwidth() {
  // A copy both reads and writes.
  const double seconds = Time(&DeviceCeilings::Copy) / 2;
  return static_cast<double>(from_.bytes()) /
         std::min(seconds, Time(&DeviceCeilings::Read));
}

double DeviceCeilings::SamplePeak() {
  const ParameterSpec& spec = matrix_[0].spec();
  return static_cast<double>(2 * spec.size() * spec.rows()) /
         Time(&DeviceCeilings::Multiply);
}

}  // namespace moe::bench
