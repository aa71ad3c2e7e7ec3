// Weights that were not packed: lines in memory, which are a matrix's rows or
// its columns.

#ifndef MOE_KERNELS_PLAIN_MATRIX_H_
#define MOE_KERNELS_PLAIN_MATRIX_H_

#include <cstddef>
#include <cstdint>

#include "moe/base/tensor.h"
#include "moe/formats/format.h"
#include "moe/kernels/panel_order.h"

namespace moe {

struct PlainMatrix {
  // Where `count` weights from `first` lie in a line, in bytes.
  struct Bytes {
    int64_t first;
    int64_t count;
  };
  Bytes BytesOf(int64_t first, int64_t count) const;

  // Stores `count` weights of a line, from `first`, as `type`.
  void Read(const std::byte* line, int64_t first, int64_t count, DType type,
            void* values) const;

  Format stored;
  // Whether the weights count as rounded to bf16, which they are not stored in.
  bool rounded = false;
  int64_t lines;
  int64_t line_length;  // In weights.
  int64_t line_stride;  // In bytes.
};

// Where the outputs of a plain matrix lie: in its lines, or along them.
struct PlainOutputs {
  // Those of half a panel are `first`, `first + step` and so on.
  struct Half {
    int64_t first;
    int64_t count;
    int64_t step;
  };
  Half HalfOf(int64_t panel, int64_t half) const;

  PanelOrder order;
  bool interleaved = false;  // Gates and ups alternate.
};

}  // namespace moe

#endif  // MOE_KERNELS_PLAIN_MATRIX_H_
