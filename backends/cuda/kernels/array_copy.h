// Brings borrowed values, with any strides, into a layout that kernels read.

#ifndef BACKENDS_CUDA_KERNELS_ARRAY_COPY_H_
#define BACKENDS_CUDA_KERNELS_ARRAY_COPY_H_

#include "backends/cuda/gpu_matrix.h"
#include "moe/base/context.h"
#include "moe/weights/array_view.h"

namespace moe::cuda {

// Writes all of the view of a matrix of floats, its padding too.
void CopyToMatrix(Context& context, const ArrayView& values,
                  const GpuMatrix& matrix);

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_KERNELS_ARRAY_COPY_H_
