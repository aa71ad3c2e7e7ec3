// GoogleTest helpers for absl::Status and absl::StatusOr.

#ifndef TESTS_KIT_MATCHERS_H_
#define TESTS_KIT_MATCHERS_H_

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

#define EXPECT_OK(...) EXPECT_EQ(::moe::kit::ErrorOf(__VA_ARGS__), "OK")
#define ASSERT_OK(...) ASSERT_EQ(::moe::kit::ErrorOf(__VA_ARGS__), "OK")
// The result is an error whose message contains `part`.
#define EXPECT_REFUSED(result, part) \
  EXPECT_THAT(::moe::kit::ErrorOf(result), ::testing::HasSubstr(part))

namespace moe::kit {

inline std::string ErrorOf(const absl::Status& status) {
  return status.ToString();
}

template <typename T>
std::string ErrorOf(const absl::StatusOr<T>& result) {
  return result.status().ToString();
}

}  // namespace moe::kit

#endif  // TESTS_KIT_MATCHERS_H_
