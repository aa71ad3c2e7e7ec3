// How a build with CUDA gets its backend. Nothing else refers to the backend by
// symbol, so present.cc calls this to draw it from its library. A test that has
// linked the emulated backend by then has the function, and gets no second one.

#ifndef BACKENDS_CUDA_LINK_H_
#define BACKENDS_CUDA_LINK_H_

namespace moe::cuda {

void LinkBackend();

}  // namespace moe::cuda

#endif  // BACKENDS_CUDA_LINK_H_
