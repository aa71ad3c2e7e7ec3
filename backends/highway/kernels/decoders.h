// Vector decoders: each turns one strip of one block of a panel into words
// that the target's multiply kernels take, exactly.

#ifndef BACKENDS_HIGHWAY_KERNELS_DECODERS_H_
#define BACKENDS_HIGHWAY_KERNELS_DECODERS_H_

#include <cstdint>

#include "backends/highway/kernels/panel.h"
#include "backends/highway/kernels/tiles.h"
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
};

// Weights `first` to `end` of each row in a strip, as floats times their
// scales. Both bounds are multiples of the format's granule.
struct Expansion {
  const float* scales;  // One for each row of the strip; null for none.
  int64_t first;
  int64_t end;
  // For each weight, kPanel elements apart: a value for each row. They are bf16
  // if the target multiplies the format in anything but f32, and has bf16.
  void* lines;
};

inline constexpr int64_t kFusedTileRows = 4;

// `store` and `multiply` return whether another pass is needed, and tick the
// product's prefetcher each time that they decode a code word. They are null if
// the stored codes already are what the kernels take.
struct Decoder {
  // For the best SIMD target that is enabled.
  static Decoder ForThisCpu(Format::Type type);

  // Stores [steps, strip width] words at `out`.
  bool (*store)(const DecodeJob& job, Prefetcher& prefetcher, uint32_t* out);
  // Decodes in registers for each tile of kFusedTileRows rows, and multiplies.
  // The sums have the same bits as with `store`. It tells no observer.
  bool (*multiply)(const DecodeJob& job, const BlockProduct& product);
  // More rows than this do better to share one decoding, through memory.
  int64_t most_fused_rows;
  // Runs every pass. For formats other than f32 and bf16.
  void (*expand)(DecodeJob job, const Expansion& expansion);
};

}  // namespace moe

#endif  // BACKENDS_HIGHWAY_KERNELS_DECODERS_H_
