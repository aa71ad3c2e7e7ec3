// How much more memory this process may use. Linux grants more than that, and
// kills the process once it is touched, so large jobs ask here first. A Buffer
// asks by itself.

#ifndef MOE_BASE_MEMORY_H_
#define MOE_BASE_MEMORY_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "moe/base/system.h"

namespace moe {

// Asking takes a fraction of a millisecond, too long for less than this.
inline constexpr int64_t kLeastCheckedBytes = 16 << 20;

// A ResourceExhausted error, unless that much more memory is free. `what` comes
// before "needs", as in "the layer".
absl::Status CheckMemory(std::string_view what, double bytes);

// The error for work that has run out of memory, and has given back its part.
absl::Status OutOfMemory(std::string_view what);

// Such as "12.3 MB", in powers of 1000.
std::string BytesText(double bytes);

// From text such as "8GiB", "1.5 GB" or "4096". "8G" is "8GiB", as elsewhere.
absl::StatusOr<int64_t> ParseBytes(std::string_view text);

}  // namespace moe

#endif  // MOE_BASE_MEMORY_H_
