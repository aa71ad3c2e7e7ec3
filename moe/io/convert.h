// A stored parameter in another format, converted as its rows are read.

#ifndef MOE_IO_CONVERT_H_
#define MOE_IO_CONVERT_H_

#include <cstdint>
#include <functional>

#include "absl/status/statusor.h"
#include "moe/io/stored_layer.h"

namespace moe {

// What rounding did to some weights.
struct Rounding {
  void operator+=(const Rounding& other);
  // The error's root mean square over that of the weights.
  double RelativeError() const;

  int64_t weights = 0;
  double squared_weights = 0;
  double squared_errors = 0;
};

// `report`, if there is one, is called from many threads for all the rows that
// change format. Reading one of those weights that is not finite, before or
// after, is then an error.
absl::StatusOr<StoredParameter> Convert(
    const StoredParameter& parameter, const Format& format,
    const std::function<void(const Rounding&)>& report = {});

}  // namespace moe

#endif  // MOE_IO_CONVERT_H_
