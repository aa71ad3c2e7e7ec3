// What a device can do at best. Each job is grown until starting it no longer
// counts, so a small GPU gets smaller ones. Like the device's own calls, these
// throw if it fails.

#ifndef TOOLS_BENCH_DEVICE_CEILINGS_H_
#define TOOLS_BENCH_DEVICE_CEILINGS_H_

#include <cstdint>
#include <memory>

#include "moe/layer/layer.h"
#include "tools/bench/ceilings.h"

namespace moe::bench {

// Copies and reads the device's memory, and runs the backend's own GEMM on one
// square matrix of random values, in the type of the experts' products.
class DeviceCeilings final : public Ceilings {
 public:
  DeviceCeilings(Context& context, const MoELayer& layer);

  double SampleBandwidth() override;
  double SamplePeak() override;

  // Data of this size is not in any cache when its turn comes again.
  int64_t beyond_caches() const { return from_.bytes(); }

 private:
  void SizeMemory(int64_t bytes);
  void SizeProduct(int64_t size);
  void Copy();
  void Read();
  void Multiply();
  // Seconds for one call of `job`.
  double Time(void (DeviceCeilings::*job)());

  Context& context_;  // The device's.
  std::unique_ptr<Backend> backend_;
  DType type_;
  Buffer from_;
  Buffer to_;
  ParameterSet matrix_;
  Buffer inputs_;
  Buffer outputs_;
};

}  // namespace moe::bench

#endif  // TOOLS_BENCH_DEVICE_CEILINGS_H_
