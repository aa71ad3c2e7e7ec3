// Writes GGUF files for tests, however wrong.

#ifndef TESTS_GGUF_WRITER_H_
#define TESTS_GGUF_WRITER_H_

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace moe::files {

struct Gguf {
  struct Tensor {
    int64_t type = 0;
    std::vector<uint64_t> shape;  // The outermost first.
    std::string bytes;
  };

  std::string Bytes() const;

  // A value is a "string", an [array] of strings, or a number.
  std::map<std::string, std::string> keys;
  std::map<std::string, Tensor> tensors;
};

// A file from text that a fuzzer can change without breaking it. A line is
//   KEY: VALUE
//   +TENSOR: TYPE DIMENSION...
//   @: OFFSET BYTE               to overwrite one, or without BYTE to cut there
std::string GgufFromOutline(std::string_view outline);

// Of small models that open.
std::vector<std::string> GgufOutlines();

}  // namespace moe::files

#endif  // TESTS_GGUF_WRITER_H_
