// The fuzzers' readers on the same few thousand mutations every time.

#include <cstddef>
#include <filesystem>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tests/fuzz/mutate.h"
#include "tests/fuzz/readers.h"
#include "tests/io/files.h"

namespace moe::fuzz {
namespace {

TEST(Readers, AcceptOrRefuseMutatedInput) {
  constexpr size_t kMutations = 1500;
  for (const Reader& reader : Readers()) {
    SCOPED_TRACE(reader.name);
    const std::filesystem::path folder = files::NewFolder();
    const std::vector<std::string> seeds = reader.seeds();
    for (const std::string& seed : seeds) {
      const absl::Status status = reader.read(seed, folder);
      EXPECT_TRUE(status.ok() || absl::IsUnimplemented(status))
          << status.message();
    }
    size_t accepted = 0;
    for (size_t i = 0; i < kMutations; ++i) {
      const std::string input = Mutate(
          seeds[i % seeds.size()], seeds[i / seeds.size() % seeds.size()], i);
      absl::Status status;
      ASSERT_NO_THROW(status = reader.read(input, folder)) << input;
      EXPECT_FALSE(absl::IsInternal(status)) << status.message() << input;
      accepted += status.ok();
    }
    // Otherwise the mutations would be testing the JSON parser, or nothing.
    EXPECT_GT(accepted, kMutations / 50);
    EXPECT_LT(accepted, kMutations * 9 / 10);
  }
}

}  // namespace
}  // namespace moe::fuzz
