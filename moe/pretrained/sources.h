// Where each parameter of a layer comes from: pieces of stored matrices.

#ifndef MOE_PRETRAINED_SOURCES_H_
#define MOE_PRETRAINED_SOURCES_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "moe/io/stored_layer.h"
#include "moe/pretrained/matrix.h"

namespace moe::pretrained {

// Every `step`th row of a matrix, from `first`.
struct Piece {
  Matrix matrix;
  int64_t first = 0;
  int64_t step = 1;
};

// Pieces of equal size that, one after the other, make up a parameter. A bias
// is a matrix of one column.
using Source = std::vector<Piece>;

// By the parameter's name.
using Sources = std::map<std::string, Source>;

// `tensor` as a matrix of plain numbers, or as the first of a stack of them.
Matrix PlainMatrix(StoredTensor tensor, int64_t rows, int64_t cols);
// The same, refusing integers and codes.
absl::StatusOr<Matrix> FloatMatrix(StoredTensor tensor, int64_t rows,
                                   int64_t cols);

// The smallest format that holds all of these exactly.
Format ExactFormat(const std::vector<const Source*>& sources);

StoredParameter Bind(const ParameterSpec& spec, Source source);

}  // namespace moe::pretrained

#endif  // MOE_PRETRAINED_SOURCES_H_
