// The matrices of a published model that lie outside its MoE layers, such as
// attention's, which quantised checkpoints store in the same ways:
//
//   MOE_ASSIGN_OR_RETURN(const StoredDense q,
//                        ReadDense(*model, "model.layers.0.self_attn.q_proj"));
//   MOE_ASSIGN_OR_RETURN(DenseLayer layer,
//                        DenseLayer::Create({.inputs = q.inputs(),
//                                            .outputs = q.outputs(),
//                                            .weights = q.format()}));
//   MOE_RETURN_IF_ERROR(q.weight.CopyTo(context, layer.weight()));

#ifndef MOE_PRETRAINED_READ_DENSE_H_
#define MOE_PRETRAINED_READ_DENSE_H_

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/base/context.h"
#include "moe/io/stored_layer.h"

namespace moe {

// It keeps its files open, and does not depend on the model's life.
struct StoredDense {
  int64_t outputs() const { return weight.spec.rows(); }
  int64_t inputs() const { return weight.spec.cols(); }
  // The smallest that holds the stored values, with its `scale_group`.
  const Format& format() const { return weight.spec.format; }

  // Stores all outputs() * inputs() values, a row for each output.
  absl::Status ReadFloats(Context& context, std::span<float> values) const;

  // [outputs, inputs]. CopyTo writes a parameter of that shape: word for word
  // if it has format(), and else rounded to its own.
  StoredParameter weight;
  // Whether it is stored as codes. Even so, format() is f32 if no other fits.
  bool quantized = false;
  // The full names of the stored tensors that stand for the weight, sorted:
  // codes, scales and the like, and the activations' scales, which are not
  // used. The module's bias is not among them.
  std::vector<std::string> tensors;
};

// `model` is from OpenModel. In a Hugging Face folder, `name` is a module's, as
// the files spell it, without ".weight". In a GGUF file it is a tensor's, such
// as "blk.0.attn_q.weight", whose rows come in the file's order. A vector, such
// as a norm's weights, is one row. No weights are read yet.
//
// The error is kNotFound if the model stores nothing of that name, as with a
// tied head or any name in a file of moekit's own. Other errors name a tensor
// that is missing, has a wrong shape, or is quantised in an unsupported way.
absl::StatusOr<StoredDense> ReadDense(const StoredModel& model,
                                      std::string_view name);

}  // namespace moe

#endif  // MOE_PRETRAINED_READ_DENSE_H_
