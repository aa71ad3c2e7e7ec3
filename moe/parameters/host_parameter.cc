#include "moe/parameters/host_parameter.h"

#include <cstdint>
#include <cstring>
#include <mutex>

#include "moe/base/status.h"
#include "moe/parameters/row_ranges.h"

namespace moe {

void HostParameter::ReadEncoded(RowRange range, uint32_t* words) const {
  // A source that reads its own range passes this very memory.
  std::memmove(words, Start(range),
               range.count * spec().row_words() * sizeof *words);
}

absl::Status HostParameter::Store(Context& context, EncodedRows source) {
  if (words_.bytes() == 0) words_ = Buffer(spec().bytes());
  MOE_RETURN_IF_ERROR(
      ForEachRange(context, spec(), [&](RowRange range, int worker) {
        return source(range, Start(range), worker);
      }));
  Publish();
  return absl::OkStatus();
}

absl::Status HostParameter::Adopt(Context& context, const ArrayView& values) {
  if (device() == nullptr || !device()->Holds(values.data))
    return Parameter::Adopt(context.host(), values);
  const auto* reader = dynamic_cast<const ArrayReader*>(device());
  if (reader == nullptr || spec().format.scalar() != Scalar::kF32)
    return Invalid(spec().name, " can only borrow main memory");
  if (words_.bytes() == 0) words_ = Buffer(spec().bytes());
  if (device_words_.bytes() == 0)
    device_words_ = Buffer(spec().bytes(), device());
  reader->ReadArray(context.On(device()), values, spec(),
                    {device_words_.As<float>(), spec().groups() * spec().rows(),
                     spec().cols()});
  newer_on_device_ = true;
  return absl::OkStatus();
}

void HostParameter::Fetch() const {
  const std::lock_guard lock(fetching_);
  if (!newer_on_device_) return;
  device()->Transfer(device_words_.As<void>(), words_.As<void>(),
                     spec().bytes());
  newer_on_device_ = false;
}

void HostParameter::Publish() {
  if (device() == nullptr) return;
  if (device_words_.bytes() == 0)
    device_words_ = Buffer(spec().bytes(), device());
  device()->Transfer(Words().As<void>(), device_words_.As<void>(),
                     spec().bytes());
}

uint32_t* HostParameter::Start(RowRange range) const {
  return Words().As<uint32_t>() +
         (range.group * spec().rows() + range.first) * spec().row_words();
}

}  // namespace moe
