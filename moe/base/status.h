// Helpers for passing absl::Status up the stack.

#ifndef MOE_BASE_STATUS_H_
#define MOE_BASE_STATUS_H_

#include <exception>
#include <new>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define MOE_RETURN_IF_ERROR(...)                                     \
  do {                                                               \
    if (absl::Status moe_status = (__VA_ARGS__); !moe_status.ok()) { \
      return moe_status;                                             \
    }                                                                \
  } while (false)

#define MOE_CONCAT_EXPANDED(a, b) a##b
#define MOE_CONCAT(a, b) MOE_CONCAT_EXPANDED(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` is a declaration.
#define MOE_ASSIGN_OR_RETURN_AS(result, target, ...) \
  auto result = (__VA_ARGS__);                       \
  if (!result.ok()) return result.status();          \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define MOE_ASSIGN_OR_RETURN(target, ...)                            \
  MOE_ASSIGN_OR_RETURN_AS(MOE_CONCAT(moe_result_, __LINE__), target, \
                          __VA_ARGS__)

namespace moe {

// An InvalidArgument error whose message is the concatenation of `parts`.
template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Puts "where: " in front of an error's message. OK stays OK.
inline absl::Status Within(std::string_view where, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(where, ": ", status.message())};
}

// Thrown by a Device, as std::bad_alloc is by the host's memory.
struct DeviceFailure : std::exception {
  explicit DeviceFailure(const absl::Status& status)
      : code(status.code()), message(status.message()) {}
  const char* what() const noexcept override { return message.c_str(); }

  absl::StatusCode code;
  std::string message;
};

// Runs `body`, turning a failed allocation or a device's failure into a status.
// Public entry points use it, so that inner code need not check either.
template <typename Body>
auto CatchFailures(const Body& body) -> decltype(body()) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of memory");
  } catch (const DeviceFailure& failure) {
    return absl::Status(failure.code, failure.message);
  }
}

}  // namespace moe

#endif  // MOE_BASE_STATUS_H_
