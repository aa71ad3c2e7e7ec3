// The f32 gradients of chosen parameters, each in its parameter's row-major
// shape. Backward adds to them. A parameter that is not tracked is frozen: it
// costs no memory and no time. For one thread at a time.
//
// The gradients of a layer on a device stay there until the host asks for them.

#ifndef MOE_PARAMETERS_GRADIENTS_H_
#define MOE_PARAMETERS_GRADIENTS_H_

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "moe/base/context.h"
#include "moe/base/mirror.h"
#include "moe/parameters/parameter.h"
#include "moe/parameters/parameter_set.h"

namespace moe {

class Gradients {
 public:
  // Where a backward operation puts a gradient.
  struct Sink {
    float* values;
    // The memory holds nothing yet, and every element must be written.
    bool overwrite;
    BFloat16* rounded = nullptr;  // In place of `values`, after TrackRounded.
  };

  // Tracks nothing: backward then computes only the input's gradient.
  Gradients() = default;
  // Tracks every trainable parameter that is not under an adapter.
  explicit Gradients(const ParameterSet& parameters);

  // Starts at zero. The gradient lives in `memory` if that is given: it then
  // has spec().size() elements and outlives its use here. It may be main
  // memory, or that of the layer's device.
  void Track(const Parameter& parameter, float* memory = nullptr);

  // The same for a matrix of the routed experts on a device, whose gradient is
  // rounded to bf16 as it is stored in `memory`, on that device. That saves the
  // f32 copy. Of() then clears it if no pass has, but returns nothing.
  absl::Status TrackRounded(const Parameter& parameter, BFloat16* memory);
  static bool CanRound(const Parameter& parameter) {
    return parameter.LivesOnDevice() && parameter.spec().per_expert;
  }

  // Null is never tracked.
  bool Tracks(const Parameter* parameter) const;

  // Takes no time: the next backward overwrites instead of adding.
  void Zero();

  // The gradient so far, in main memory, or an empty span for a frozen
  // parameter. After a backward pass on a device, ask again.
  std::span<float> Of(const Parameter& parameter);
  // The same on the context's side.
  std::span<float> Of(const Parameter& parameter, const Context& context);

  // For backends, which save a pass by overwriting. `parameter` is tracked.
  Sink Open(const Parameter& parameter, Side side = Side::kHost);

  // Brings the memory that was given to Track up to date. Backward does so.
  void Settle();

  // A graph writes without telling this object, which then could not know when
  // to copy or to zero. So it may only write to memory that was given to Track.
  absl::Status CheckCapturable() const;

 private:
  struct Entry {
    const Parameter* parameter;
    std::unique_ptr<Mirror> values;
    bool zero = true;
    BFloat16* rounded = nullptr;
  };

  Entry& EntryOf(const Parameter& parameter);

  std::vector<Entry> entries_;
};

}  // namespace moe

#endif  // MOE_PARAMETERS_GRADIENTS_H_
