#include "tools/training/byte_model.h"

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "moe/base/status.h"
#include "moe/config/config.h"
#include "moe/device/transfer.h"
#include "moe/plugin/backend.h"
#include "moe/routing/plan.h"
#include "moe/simd/rows.h"
#include "tools/training/dense_math.h"

namespace moe {
namespace {

constexpr int64_t kByteValues = 256;
constexpr int64_t kContext = TextBatch::kContextBytes;

// The embedding has a table of all byte values for each place in the context.
int64_t EmbeddingRow(const TextBatch& batch, int64_t token, int64_t place) {
  return place * kByteValues + batch.contexts[token * kContext + place];
}

TextBatch OwnSequences(const TextBatch& whole, const Ranks* ranks) {
  if (ranks == nullptr) return whole;
  const int64_t sequences = std::ssize(whole.sequence_offsets) - 1;
  const auto offsets =
      std::span(whole.sequence_offsets)
          .subspan(ranks->FirstOf(sequences), ranks->ShareOf(sequences) + 1);
  const int64_t first = offsets.front();
  const int64_t end = offsets.back();
  TextBatch own = {{whole.targets.begin() + first, whole.targets.begin() + end},
                   {whole.contexts.begin() + first * kContext,
                    whole.contexts.begin() + end * kContext}};
  for (const int64_t offset : offsets.subspan(1))
    own.sequence_offsets.push_back(offset - first);
  return own;
}

// Still without its `x`.
Batch LayerBatch(Context& context, const TextBatch& batch, Mode mode) {
  const auto ids = context.scratch().Allocate<int32_t>(batch.tokens());
  for (size_t t = 0; t < ids.size(); ++t) ids[t] = batch.contexts[t * kContext];
  return {.token_ids = ids,
          .sequence_offsets = batch.sequence_offsets,
          .mode = mode};
}

}  // namespace

// What backward needs of a forward pass, in the context's scratch memory.
struct ByteModel::Pass {
  std::vector<RmsNorm> norms;  // One before each layer, and before the head.
  Tensor grad_logits;
  double loss;
};

ByteModel::ByteModel(std::vector<Trainer> layers,
                     std::unique_ptr<Backend> backend, ParameterSet parameters,
                     AdamW optimizer, Ends ends)
    : layers_(std::move(layers)),
      backend_(std::move(backend)),
      parameters_(std::move(parameters)),
      optimizer_(std::move(optimizer)),
      ends_(ends) {}

absl::StatusOr<ByteModel> ByteModel::Create(Context& context,
                                            std::vector<Trainer> layers,
                                            RandomKey key) {
  const LayerConfig& config = layers.front().layer().config();
  // The embedding, the norms and the head work in main memory.
  const bool on_device = layers.front().layer().device() != nullptr;
  MOE_ASSIGN_OR_RETURN(
      auto backend, NewBackend(on_device ? BackendConfig() : config.backend));
  const int64_t width = config.d_model;
  ParameterSet parameters;
  Ends ends;
  ends.embedding = parameters.AddHost({.name = "embedding",
                                       .shape = {kContext, kByteValues, width},
                                       .initial_deviation = 0.1F});
  ends.head.weight = parameters.Add(backend->NewMatrix(
      {.name = "head",
       .shape = {1, kByteValues, width},
       .initial_deviation = 0.1F / std::sqrt(static_cast<float>(width))}));
  for (int64_t i = 0; i < parameters.size(); ++i) {
    MOE_RETURN_IF_ERROR(parameters[i].Initialize(context, key));
  }
  MOE_ASSIGN_OR_RETURN(AdamW optimizer, AdamW::Create(parameters));
  return ByteModel(std::move(layers), std::move(backend), std::move(parameters),
                   std::move(optimizer), ends);
}

int64_t ByteModel::TotalParameters() const {
  int64_t total = 0;
  for (const ParameterSpec& spec : parameters_.Specs()) total += spec.size();
  for (const Trainer& trainer : layers_) {
    total += trainer.layer().Summary().total_parameters;
  }
  return total;
}

Tensor ByteModel::Embed(Context& context, const TextBatch& batch) const {
  const Tensor x = ScratchZeros(context, batch.tokens(), width());
  const float* table = ends_.embedding->values().data();
  context.ForRanges(
      x.rows, kContext * x.cols, [&](int64_t begin, int64_t end, int) {
        for (int64_t t = begin; t < end; ++t) {
          for (int64_t place = 0; place < kContext; ++place) {
            AddScaled(1, DType::kF32,
                      table + EmbeddingRow(batch, t, place) * x.cols,
                      {x.Row(t), static_cast<size_t>(x.cols)});
          }
        }
      });
  return x;
}

void ByteModel::EmbedBackward(const TextBatch& batch, ConstTensor grad_x) {
  const std::span<float> table = optimizer_.gradients().Of(*ends_.embedding);
  const int64_t cols = grad_x.cols;
  for (int64_t t = 0; t < grad_x.rows; ++t) {
    for (int64_t place = 0; place < kContext; ++place) {
      AddScaled(1, DType::kF32, grad_x.Row(t),
                table.subspan(EmbeddingRow(batch, t, place) * cols, cols));
    }
  }
}

absl::StatusOr<ByteModel::Pass> ByteModel::Forward(Context& context,
                                                   const TextBatch& batch,
                                                   double share, Mode mode) {
  Arena& scratch = context.scratch();
  Batch input = LayerBatch(context, batch, mode);
  const Tensor x = Embed(context, batch);
  const Tensor y = scratch.AllocateTensor(DType::kF32, x.rows, x.cols);
  Pass pass;
  for (Trainer& trainer : layers_) {
    input.x = pass.norms.emplace_back(context, x).rows;
    MOE_RETURN_IF_ERROR(mode == Mode::kTraining
                            ? trainer.Forward(context, input, y)
                            : trainer.layer().Forward(context, input, y));
    AddRows(context, y, x);
  }
  const Tensor logits =
      scratch.AllocateTensor(DType::kF32, x.rows, kByteValues);
  MOE_RETURN_IF_ERROR(backend_->Project(
      context, Plan::Dense(x.rows, scratch),
      pass.norms.emplace_back(context, x).rows, ends_.head, {}, logits, {}));
  pass.loss =
      x.rows == 0 ? 0 : share * CrossEntropy(context, logits, batch.targets);
  for (int64_t t = 0; share < 1 && t < logits.rows; ++t) {
    for (float& value : std::span(logits.Row(t), kByteValues))
      value *= static_cast<float>(share);
  }
  pass.grad_logits = logits;
  return pass;
}

absl::Status ByteModel::Backward(Context& context, const TextBatch& batch,
                                 const Pass& pass) {
  const Tensor grad_x = ScratchZeros(context, batch.tokens(), width());
  const Tensor grad_norm = ScratchZeros(context, batch.tokens(), width());
  MOE_RETURN_IF_ERROR(backend_->ProjectBackward(
      context, Plan::Dense(batch.tokens(), context.scratch()),
      pass.norms.back().rows, ends_.head, pass.grad_logits, grad_norm,
      optimizer_.gradients()));
  pass.norms.back().Backward(context, grad_norm, grad_x);
  for (int64_t i = std::ssize(layers_) - 1; i >= 0; --i) {
    MOE_RETURN_IF_ERROR(layers_[i].Backward(context, grad_x, grad_norm));
    pass.norms[i].Backward(context, grad_norm, grad_x);
  }
  EmbedBackward(batch, grad_x);
  return absl::OkStatus();
}

absl::StatusOr<double> ByteModel::Run(Context& context, const TextBatch& whole,
                                      Mode mode) {
  const Arena::Scope scope(context.scratch());
  const TextBatch batch = OwnSequences(whole, ranks());
  const double share =
      static_cast<double>(batch.tokens()) / static_cast<double>(whole.tokens());
  MOE_ASSIGN_OR_RETURN(Pass pass, Forward(context, batch, share, mode));
  if (mode == Mode::kTraining)
    MOE_RETURN_IF_ERROR(Backward(context, batch, pass));
  MOE_RETURN_IF_ERROR(SumOverRanks(ranks(), "the loss", {&pass.loss, 1}));
  return pass.loss;
}

absl::StatusOr<double> ByteModel::Evaluate(Context& context,
                                           const TextBatch& batch) {
  return Run(context, batch, Mode::kInference);
}

absl::StatusOr<double> ByteModel::ForwardAndBackward(Context& context,
                                                     const TextBatch& batch) {
  return Run(context, batch, Mode::kTraining);
}

absl::Status ByteModel::Step(Context& context, const AdamWOptions& options,
                             double max_gradient_norm) {
  for (int64_t i = 0; ranks() != nullptr && i < parameters_.size(); ++i) {
    MOE_RETURN_IF_ERROR(ranks()->Sum(
        parameters_[i].spec().name, optimizer_.gradients().Of(parameters_[i])));
  }
  if (max_gradient_norm > 0) {
    std::vector<AdamW*> optimizers = {&optimizer_};
    for (Trainer& trainer : layers_) optimizers.push_back(&trainer.optimizer());
    MOE_RETURN_IF_ERROR(
        ClipByGlobalNorm(context, optimizers, max_gradient_norm).status());
  }
  const TrainerOptions clipped_already = {.adamw = options};
  for (Trainer& trainer : layers_) {
    MOE_RETURN_IF_ERROR(trainer.Step(context, clipped_already).status());
  }
  return optimizer_.Step(context, options);
}

absl::StatusOr<OwnedRouting> ByteModel::RouteFirstLayer(Context& context,
                                                        const TextBatch& batch,
                                                        Mode mode) const {
  const Arena::Scope scope(context.scratch());
  Batch input = LayerBatch(context, batch, mode);
  input.x = RmsNorm(context, Embed(context, batch)).rows;
  Cache cache(Cache::Keep::kRouting);
  MOE_RETURN_IF_ERROR(layers_.front().layer().Route(context, input, cache));
  return OwnedRouting(cache.routing());
}

}  // namespace moe
