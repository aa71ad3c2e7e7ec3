#include "moe/parameters/host_parameter.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace moe {

void HostParameter::ReadEncoded(RowRange range, uint32_t* words) const {
  // A source that reads its own range passes this very memory.
  std::memmove(words, Start(range),
               range.count * spec().row_words() * sizeof *words);
}

absl::Status HostParameter::Store(Context& context, EncodedRows source) {
  if (words_.bytes() == 0) words_ = Buffer(spec().bytes());
  const int64_t ranges = CeilDiv(spec().rows(), kMostRowsAtOnce);
  return context.TryTasks(
      spec().groups() * ranges, [&](int64_t task, int worker) {
        const int64_t first = task % ranges * kMostRowsAtOnce;
        const RowRange range{task / ranges, first,
                             std::min(kMostRowsAtOnce, spec().rows() - first)};
        return source(range, Start(range), worker);
      });
}

uint32_t* HostParameter::Start(RowRange range) const {
  return words_.As<uint32_t>() +
         (range.group * spec().rows() + range.first) * spec().row_words();
}

}  // namespace moe
