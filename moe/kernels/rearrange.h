// Laying rows out as panels, for products whose reduction axis runs down them.

#ifndef MOE_KERNELS_REARRANGE_H_
#define MOE_KERNELS_REARRANGE_H_

#include <cstdint>

#include "moe/base/tensor.h"
#include "moe/kernels/panel.h"

namespace moe {

// Some rows of a tensor: `first` to `first + count`, or those entries of
// `index`.
struct RowList {
  const void* At(int64_t i, int64_t col) const {
    return tensor.At(index == nullptr ? first + i : index[first + i], col);
  }

  ConstTensor tensor;
  const int32_t* index;
  int64_t first;
  int64_t count;
};

// Lays out `panels` runs of 64 columns, from `first_col`, as panels whose
// reduction axis runs down the rows. They lie `panel_stride` words apart, and
// are padded with zeros. For kBF16 the rows must be bf16; kF32 takes either
// type. Returns the steps in a panel.
int64_t RowsToPanels(const RowList& rows, int64_t first_col, int64_t panels,
                     DType type, uint32_t* out, int64_t panel_stride);

}  // namespace moe

#endif  // MOE_KERNELS_REARRANGE_H_
