// A parameter stored as plain rows in main memory: biases, buffers, and the
// matrices of a backend that does not pack. If its layer runs on a device, each
// write is copied there too.

#ifndef MOE_PARAMETERS_HOST_PARAMETER_H_
#define MOE_PARAMETERS_HOST_PARAMETER_H_

#include <cstdint>
#include <span>

#include "moe/base/buffer.h"
#include "moe/parameters/parameter.h"

namespace moe {

class HostParameter final : public Parameter {
 public:
  using Parameter::Parameter;

  // Only for f32, and only after the first write.
  std::span<const float> values() const {
    return {words_.As<float>(), static_cast<size_t>(spec().size())};
  }
  // For a router to update its buffers in place.
  std::span<float> mutable_values() {
    return {words_.As<float>(), static_cast<size_t>(spec().size())};
  }

  // The values on the context's side.
  std::span<const float> values(const Context& context) const {
    const Buffer& words = context.device() == nullptr ? words_ : device_words_;
    return {words.As<float>(), static_cast<size_t>(spec().size())};
  }
  // Copies a change that was made in place to the device, if there is one.
  void Publish();

  void ReadEncoded(RowRange range, uint32_t* words) const override;

 private:
  absl::Status Store(Context& context, EncodedRows source) override;
  uint32_t* Start(RowRange range) const;

  Buffer words_;
  Buffer device_words_;
};

}  // namespace moe

#endif  // MOE_PARAMETERS_HOST_PARAMETER_H_
