// A kernel multiplies one format on one kind of CPU. It is a record: what it
// needs, how it lays out weights and inputs, and its tiles. Blocking,
// prefetching and threading are not its business.
//
// A format needs no kernel. Without one, its plain `decode` feeds the f32
// tiles.

#ifndef MOE_KERNELS_KERNEL_H_
#define MOE_KERNELS_KERNEL_H_

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "moe/formats/format.h"
#include "moe/kernels/inputs.h"
#include "moe/kernels/tiles.h"

namespace moe {

// One block of the 64 rows of a panel. A line is one word of `line` rows side
// by side. If that is less than a panel, the block lies strip after strip.
struct StoredBlock {
  // The parts of the rows from `column` on, with a word in every `line`.
  Block At(int64_t column) const {
    const uint32_t* strip =
        start + (column & -line) * words + (column & (line - 1));
    return {strip, strip + header_words * line,
            strip + (words - code_words) * line};
  }

  const uint32_t* start;
  int64_t line;
  // Of one row.
  int64_t words;
  int64_t header_words;
  int64_t code_words;
};

// Asks for weights `first` to `end` of each row of a block, as their values
// before any rotation is undone. Both are multiples of the format's granule.
struct Expansion {
  int64_t first;
  int64_t end;
  Tensor lines;  // A row for each weight, with a value for each of 64 rows.
};

struct Kernel {
  // The fastest that is registered for the instruction set in use.
  static std::optional<Kernel> For(const Format& format);

  Instruction instruction;
  CpuFeatures needs = FeaturesFor(instruction);

  // The layout of the weights.
  int64_t line = kPanel;
  // Rearranges `words` lines of a strip's codes in place, or undoes that. Null
  // leaves them as they are.
  void (*reorder)(uint32_t* codes, int64_t words, bool undo) = nullptr;

  // The layout of the inputs. Floats need none.
  Quantizer quantizer = {};

  // Multiplies a block. Of `product` it fills in the weights and their scales.
  // `scratch` has room for kScratchWords.
  void (*multiply)(const StoredBlock& block, BlockProduct product,
                   uint32_t* scratch);
  // Up to this many rows it reads a block once, in order, so that prefetching
  // need not be a whole block ahead.
  int64_t most_streamed_rows = 0;
  int64_t streaming_lead = 0;  // How many bytes it is ahead then.
  // For the backward pass. Null for f32 and bf16.
  void (*expand)(const StoredBlock& block, const Expansion& to) = nullptr;

  static constexpr int64_t kScratchWords = 256 * kPanel;
};

// `offer` adds the kernels of the SIMD target that is in use. A format may have
// several such functions. For start-up only.
bool RegisterKernels(std::string_view format,
                     void (*offer)(std::vector<Kernel>& kernels));

}  // namespace moe

// For a function that is compiled for each of Highway's targets.
#define MOE_REGISTER_KERNELS(format, Offer)                                \
  HWY_EXPORT(Offer);                                                       \
  [[maybe_unused]] static const bool kRegistered##Offer =                  \
      ::moe::RegisterKernels(format, [](std::vector<::moe::Kernel>& all) { \
        HWY_DYNAMIC_DISPATCH(Offer)(all);                                  \
      })

#endif  // MOE_KERNELS_KERNEL_H_
