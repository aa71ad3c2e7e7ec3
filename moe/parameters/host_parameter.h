// A parameter stored as plain rows in main memory: biases, buffers, and the
// matrices of a backend that does not pack. If its layer runs on a device, each
// write is copied there too. Values that are borrowed from the device's memory
// are copied within it, and come to the host only if the host reads them.

#ifndef MOE_PARAMETERS_HOST_PARAMETER_H_
#define MOE_PARAMETERS_HOST_PARAMETER_H_

#include <atomic>
#include <cstdint>
#include <mutex>
#include <span>

#include "moe/base/buffer.h"
#include "moe/parameters/parameter.h"

namespace moe {

// Implemented by a device whose parameters can borrow its memory.
class ArrayReader {
 public:
  virtual ~ArrayReader() = default;

  // Queues a copy of `values`, in the shape of `spec`, on the stream of the
  // device's `context`. `to` has all the groups' rows in turn.
  virtual void ReadArray(Context& context, const ArrayView& values,
                         const ParameterSpec& spec, Tensor to) const = 0;
};

class HostParameter final : public Parameter {
 public:
  using Parameter::Parameter;

  // Only for f32, and only after the first write.
  std::span<const float> values() const {
    return {Words().As<float>(), static_cast<size_t>(spec().size())};
  }
  // For a router to update its buffers in place.
  std::span<float> mutable_values() {
    return {Words().As<float>(), static_cast<size_t>(spec().size())};
  }

  // The values on the context's side.
  std::span<const float> values(const Context& context) const {
    const Buffer& words = context.device() == nullptr ? Words() : device_words_;
    return {words.As<float>(), static_cast<size_t>(spec().size())};
  }
  // Copies a change that was made in place to the device, if there is one.
  void Publish();

  void ReadEncoded(RowRange range, uint32_t* words) const override;

 private:
  absl::Status Store(Context& context, EncodedRows source) override;
  absl::Status Adopt(Context& context, const ArrayView& values) override;
  uint32_t* Start(RowRange range) const;

  // Up to date.
  const Buffer& Words() const {
    if (newer_on_device_) Fetch();
    return words_;
  }
  void Fetch() const;

  Buffer words_;
  Buffer device_words_;
  mutable std::atomic<bool> newer_on_device_ = false;
  mutable std::mutex fetching_;
};

}  // namespace moe

#endif  // MOE_PARAMETERS_HOST_PARAMETER_H_
