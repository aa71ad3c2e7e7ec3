// A folder of JSON and safetensors files as one short text, in which a changed
// name, type or shape still gives a well-formed file:
//
//   == config.json
//   {"model_type": "mixtral"}
//   == model.safetensors
//   # key value of the metadata
//   name F32 0000803f 4 8
//
// A tensor's line has its first bytes in hex, which are repeated to fill it,
// and then its shape.

#ifndef TESTS_FUZZ_OUTLINE_H_
#define TESTS_FUZZ_OUTLINE_H_

#include <filesystem>
#include <string>
#include <string_view>

namespace moe::fuzz {

// Of one file. Outlines can be joined.
std::string Outline(const std::filesystem::path& file, std::string_view name);

// Replaces what is in `folder`. Large tensors are left out.
void WriteOutlined(std::string_view outline,
                   const std::filesystem::path& folder);

}  // namespace moe::fuzz

#endif  // TESTS_FUZZ_OUTLINE_H_
