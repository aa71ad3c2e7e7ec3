// A small next-byte model whose only hidden layers are MoE layers:
//
//   x = the sum of an embedding of each of the last few bytes
//   x += layer(rms_norm(x)), for each layer
//   logits = head(rms_norm(x))
//
// Nothing but a router can mix one token with another. A token's id is the byte
// before it. Results have the same bits for any number of threads.
//
// If the layers are divided among ranks, all pass the same batch, and each
// works on its share of the sequences.

#ifndef TOOLS_TRAINING_BYTE_MODEL_H_
#define TOOLS_TRAINING_BYTE_MODEL_H_

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/base/context.h"
#include "moe/base/tensor.h"
#include "moe/parameters/parameter_set.h"
#include "moe/plugin/backend.h"
#include "moe/routing/routing.h"
#include "moe/training/adamw.h"
#include "moe/training/trainer.h"
#include "tools/training/corpus.h"

namespace moe {

class ByteModel {
 public:
  // Around at least one layer, all of one width. The embedding and the head
  // start from `key`.
  static absl::StatusOr<ByteModel> Create(Context& context,
                                          std::vector<Trainer> layers,
                                          RandomKey key);

  // The mean cross-entropy in nats, in inference mode. Changes nothing.
  absl::StatusOr<double> Evaluate(Context& context, const TextBatch& batch);
  // The same in training mode; also adds to the gradients and the load.
  absl::StatusOr<double> ForwardAndBackward(Context& context,
                                            const TextBatch& batch);
  // Clips all the gradients together, unless `max_gradient_norm` is 0, and
  // steps.
  absl::Status Step(Context& context, const AdamWOptions& options,
                    double max_gradient_norm);

  // What the first layer chooses for `batch`. Changes nothing.
  absl::StatusOr<OwnedRouting> RouteFirstLayer(Context& context,
                                               const TextBatch& batch,
                                               Mode mode) const;

  std::span<Trainer> layers() { return layers_; }
  std::span<const Trainer> layers() const { return layers_; }
  // Of the embedding and the head.
  AdamW& optimizer() { return optimizer_; }
  const AdamW& optimizer() const { return optimizer_; }
  int64_t TotalParameters() const;

 private:
  struct Pass;
  struct Ends {
    const HostParameter* embedding;
    Linear head;
  };

  ByteModel(std::vector<Trainer> layers, std::unique_ptr<Backend> backend,
            ParameterSet parameters, AdamW optimizer, Ends ends);

  int64_t width() const { return layers_.front().layer().config().d_model; }
  Ranks* ranks() const { return RanksOf(layers_.front().layer().partition()); }
  absl::StatusOr<double> Run(Context& context, const TextBatch& whole,
                             Mode mode);
  Tensor Embed(Context& context, const TextBatch& batch) const;
  void EmbedBackward(const TextBatch& batch, ConstTensor grad_x);
  // `batch` is that `share` of all the tokens.
  absl::StatusOr<Pass> Forward(Context& context, const TextBatch& batch,
                               double share, Mode mode);
  absl::Status Backward(Context& context, const TextBatch& batch,
                        const Pass& pass);

  std::vector<Trainer> layers_;
  std::unique_ptr<Backend> backend_;
  ParameterSet parameters_;
  AdamW optimizer_;
  Ends ends_;
};

}  // namespace moe

#endif  // TOOLS_TRAINING_BYTE_MODEL_H_
