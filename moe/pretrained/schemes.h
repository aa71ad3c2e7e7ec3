// Finds a matrix's tensors in a block, in whichever way it is quantised. The
// tensors decide the scheme, matrix by matrix, since checkpoints mix them;
// `quantization_config` gives what they leave open.

#ifndef MOE_PRETRAINED_SCHEMES_H_
#define MOE_PRETRAINED_SCHEMES_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "json/value.h"
#include "moe/pretrained/block.h"
#include "moe/pretrained/matrix.h"
#include "moe/pretrained/quantization.h"

namespace moe::pretrained {

// What is looked for: `stack` matrices of [rows, cols], or one if that is 0.
struct MatrixShape {
  int64_t rows;
  int64_t cols;
  int64_t stack = 0;
  bool transposed = false;  // Each is stored as [cols, rows].
  bool flat = false;        // The stack is one tall matrix.
};

class Schemes {
 public:
  // Refuses a method that moekit cannot read, by name.
  static absl::StatusOr<Schemes> FromConfig(const Json::Value& quantization);

  // The name of the tensor with the floats or codes of the matrix `name`.
  static std::string ElementsName(const Block& block, const std::string& name);

  // That tensor, with the shape that its weights have once they are unpacked.
  // It is for sizes that nothing else gives, and is not for reading.
  absl::StatusOr<StoredTensor> Unpacked(Block& block,
                                        const std::string& name) const;

  // The first of a stack.
  absl::StatusOr<Matrix> Take(Block& block, const std::string& name,
                              MatrixShape shape) const;

 private:
  Quantization quantization_;
};

}  // namespace moe::pretrained

#endif  // MOE_PRETRAINED_SCHEMES_H_
