#include "python/binding/layer.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "moe/base/status.h"

namespace moe::python {
namespace {

Trainer Frozen(MoELayer layer) {
  std::vector<std::string> names = layer.parameters().TrainableNames();
  return Take(Trainer::Create(std::move(layer), {}, std::move(names)));
}

}  // namespace

Layer::Layer(MoELayer layer, std::vector<Borrower> borrowers,
             std::shared_ptr<Lock> lock)
    : trainer_(Frozen(std::move(layer))),
      borrowers_(std::move(borrowers)),
      lock_(std::move(lock)) {}
Layer::Layer(Trainer trainer) : trainer_(std::move(trainer)) {}

Call::Call(Layer& layer, const Loan& loan)
    : Turn(*layer.lock_, layer.borrowers_.empty() ? kRead : kWrite,
           layer.PlaceFor(std::get<1>(loan), std::get<2>(loan))),
      trainer_(layer.trainer_) {
  const std::vector<Array>& arrays = std::get<0>(loan);
  CheckShape("the list of weights", {{std::ssize(arrays)}},
             {{std::ssize(layer.borrowers_)}});
  borrowers_ = layer.borrowers_;
  for (size_t i = 0; i < arrays.size(); ++i) {
    const auto [parameter, interleaved] = borrowers_[i];
    const ParameterSpec& spec = parameter->spec();
    CheckShape(spec.name, {arrays[i].shape_ptr(), arrays[i].ndim()},
               spec.shape);
    const bool on_gpu = arrays[i].device_type() != nb::device::cpu::value;
    if (arrays[i].data() == nullptr || on_gpu != (queue() != nullptr)) {
      Check(Invalid(spec.name,
                    " was freed or moved: shard or move only whole layers, "
                    "between steps"));
    }
    Check(parameter->Borrow(context(),
                            ViewOf(spec.name, arrays[i], interleaved)));
  }
}

Call::~Call() {
  for (const Borrower& borrower : borrowers_) borrower.parameter->Release();
}

Batch Call::BatchOf(const Input& x, const Flat<uint8_t>& mask,
                    const Flat<int32_t>& token_ids) const {
  Batch batch{ReadRows("the input", x, scratch()), SpanOf(mask),
              SpanOf(token_ids)};
  if (x.ndim() < 3 || batch.x.rows == 0) return batch;
  const int64_t length = x.shape_ptr()[x.ndim() - 2];
  const auto offsets = scratch().Allocate<int64_t>(batch.x.rows / length + 1);
  for (int64_t i = 0; i < std::ssize(offsets); ++i) offsets[i] = i * length;
  batch.sequence_offsets = offsets;
  return batch;
}

Batch WithSeed(Batch batch, int64_t seed) {
  batch.mode = seed < 0 ? Mode::kInference : Mode::kTraining;
  batch.random_counter = std::max<int64_t>(seed, 0);
  return batch;
}

}  // namespace moe::python
