// What this machine can do at best, with the threads of a context. Both
// ceilings drift on a shared machine, so sample them between the timings that
// they are compared with.

#ifndef TOOLS_BENCH_CEILINGS_H_
#define TOOLS_BENCH_CEILINGS_H_

#include <cstdint>

#include "moe/base/buffer.h"
#include "moe/base/context.h"
#include "moe/formats/format.h"
#include "moe/kernels/instruction.h"

namespace moe::bench {

// Data of this size is not in any cache when its turn comes again.
inline constexpr int64_t kBeyondCaches = int64_t{1} << 30;

class Ceilings {
 public:
  virtual ~Ceilings() = default;

  // Bytes moved a second, by the fastest of several ways.
  virtual double SampleBandwidth() = 0;
  // Operations a second (two for a multiply-add), over a few milliseconds.
  virtual double SamplePeak() = 0;
};

// Reads memory, and runs the CPU's fastest multiply for operands of the width
// that `format` is multiplied in, from registers alone.
class HostCeilings final : public Ceilings {
 public:
  HostCeilings(Context& context, const Format& format);

  double SampleBandwidth() override;
  double SamplePeak() override;

 private:
  struct Reader {
    int64_t streams;
    int64_t prefetch_distance;  // In bytes; 0 leaves it to the hardware.
  };

  double Sample(Reader reader);

  Context& context_;
  Instruction instruction_;
  Buffer memory_;
  int64_t next_slice_ = 0;
};

}  // namespace moe::bench

#endif  // TOOLS_BENCH_CEILINGS_H_
