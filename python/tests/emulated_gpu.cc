// What gpus.py asks of the emulated GPU, through ctypes.

#include <cstddef>

#include "cuda_runtime.h"

#pragma GCC visibility push(default)
extern "C" {

void EmulatedAdopt(const void* memory, size_t bytes) {
  moe::emulator::Adopt(memory, bytes);
}
void EmulatedDisown() { moe::emulator::Disown(); }
void* EmulatedAllocate(size_t bytes) {
  void* memory = nullptr;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  cudaMalloc(&memory, bytes);
  cudaThreadExchangeStreamCaptureMode(&mode);
  return memory;
}
int EmulatedFree(void* memory) { return cudaFree(memory); }

cudaStream_t EmulatedNewStream() {
  cudaStream_t stream = nullptr;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  return stream;
}
int EmulatedWait(cudaStream_t stream) { return cudaStreamSynchronize(stream); }

int EmulatedBeginCapture(cudaStream_t stream) {
  return cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
}
cudaGraph_t EmulatedEndCapture(cudaStream_t stream) {
  cudaGraph_t graph = nullptr;
  cudaStreamEndCapture(stream, &graph);
  return graph;
}
int EmulatedReplay(cudaGraph_t graph, cudaStream_t stream) {
  return cudaGraphLaunch(graph, stream);
}

}  // extern "C"
#pragma GCC visibility pop
