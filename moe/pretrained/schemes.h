// Finds a matrix's tensors in a block, in whichever way it is quantised. The
// tensors decide the scheme, matrix by matrix, since checkpoints mix them;
// `quantization_config` gives the sizes of the tiles.

#ifndef MOE_PRETRAINED_SCHEMES_H_
#define MOE_PRETRAINED_SCHEMES_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "json/value.h"
#include "moe/pretrained/block.h"
#include "moe/pretrained/matrix.h"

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

  // For a single matrix whose shape nothing else gives. A vector is one row.
  absl::StatusOr<MatrixShape> StoredShape(Block& block,
                                          const std::string& name) const;

  // The first of a stack.
  absl::StatusOr<Matrix> Take(Block& block, const std::string& name,
                              MatrixShape shape) const;

 private:
  absl::Status ReadCompressedTensors(const Json::Value& quantization);
  absl::Status AddTile(const Json::Value& rows, const Json::Value& cols);
  absl::Status TakeScales(Block& block, const std::string& name,
                          const MatrixShape& shape, Matrix& matrix) const;

  std::vector<Tile> tiles_;
  bool asymmetric_ = false;
};

}  // namespace moe::pretrained

#endif  // MOE_PRETRAINED_SCHEMES_H_
