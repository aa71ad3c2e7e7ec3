// The readers that are fuzzed, by libFuzzer (tools/fuzz/run) and by a seeded
// test. Whatever a reader accepts is also loaded and run, if it is small.

#ifndef TESTS_FUZZ_READERS_H_
#define TESTS_FUZZ_READERS_H_

#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"

namespace moe::fuzz {

struct Reader {
  std::string_view name;
  // Valid inputs, made from files under tests/.
  std::vector<std::string> (*seeds)();
  // Returns the reader's verdict. A fault crashes or throws. `folder` is for
  // the reader's files.
  absl::Status (*read)(std::string_view input,
                       const std::filesystem::path& folder);
};

// "config", "safetensors", "checkpoint" and "gguf".
std::span<const Reader> Readers();

}  // namespace moe::fuzz

#endif  // TESTS_FUZZ_READERS_H_
