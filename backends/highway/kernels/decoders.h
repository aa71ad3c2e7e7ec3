// Vector decoders: each turns one strip of one block of a panel into words
// that the target's multiply kernels take, exactly.

#ifndef BACKENDS_HIGHWAY_KERNELS_DECODERS_H_
#define BACKENDS_HIGHWAY_KERNELS_DECODERS_H_

#include <cstdint>

#include "backends/highway/kernels/panel.h"
#include "moe/formats/format.h"

namespace moe {

struct DecodeJob {
  // The block's parts, at the strip's first column.
  const uint32_t* side;
  const uint32_t* codes;
  int64_t code_words;  // Of one row.

  // A block of mxfp4 whose exponents are far apart takes several passes, each
  // with scales of its own. Other formats take one.
  int pass;
  float* scales;  // Written for mxfp4.

  uint32_t* out;           // [steps, strip width]
  Prefetcher* prefetcher;  // Ticks once for each code word.
};

// Returns whether another pass is needed.
using Decoder = bool (*)(const DecodeJob&);

// For the best SIMD target that is enabled. Null if the stored codes already
// are what the kernels take.
Decoder DecoderFor(Format::Type type);

}  // namespace moe

#endif  // BACKENDS_HIGHWAY_KERNELS_DECODERS_H_
