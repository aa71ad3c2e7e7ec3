#include "moe/parameters/host_parameter.h"

#include <cstdint>
#include <cstring>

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

void HostParameter::Publish() {
  if (device() == nullptr) return;
  if (device_words_.bytes() == 0)
    device_words_ = Buffer(spec().bytes(), device());
  device()->Transfer(words_.As<void>(), device_words_.As<void>(),
                     spec().bytes());
}

uint32_t* HostParameter::Start(RowRange range) const {
  return words_.As<uint32_t>() +
         (range.group * spec().rows() + range.first) * spec().row_words();
}

}  // namespace moe
