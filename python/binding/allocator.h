// Takes GPUs' memory from Python, and so from PyTorch's allocator.

#ifndef PYTHON_BINDING_ALLOCATOR_H_
#define PYTHON_BINDING_ALLOCATOR_H_

#include "nanobind/nanobind.h"

namespace moe::python {

// `allocate(gpu, bytes)` returns an object that owns the memory at its
// `data_ptr()`, or None to leave it to the GPU's own allocator.
void AllocateWith(nanobind::callable allocate);

}  // namespace moe::python

#endif  // PYTHON_BINDING_ALLOCATOR_H_
