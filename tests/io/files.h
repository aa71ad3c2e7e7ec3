// Files for tests.

#ifndef TESTS_IO_FILES_H_
#define TESTS_IO_FILES_H_

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "moe/io/safetensors_reader.h"

namespace moe::files {

// A new, empty folder.
std::filesystem::path NewFolder();

std::string Read(const std::filesystem::path& path);
void Write(const std::filesystem::path& path, std::string_view content);

// The names in a folder, sorted.
std::vector<std::string> List(const std::filesystem::path& folder);

// The bytes of a safetensors file, however wrong its header.
std::string Framed(std::string_view header, std::string_view data);

// A tensor with its bytes.
struct RawTensor {
  static RawTensor Floats(Shape shape, const std::vector<float>& values);

  ElementType type;
  Shape shape;
  std::string bytes;
};
using RawTensors = std::map<std::string, RawTensor>;

RawTensors ReadTensors(const std::filesystem::path& path);
void WriteTensors(const std::filesystem::path& path, const RawTensors& tensors,
                  const std::map<std::string, std::string>& metadata = {});

// The values of a tensor of any type.
std::vector<float> Values(const std::filesystem::path& path,
                          std::string_view name);

// The largest difference over the largest expected value; infinite for NaN or
// for different sizes.
double RelativeError(const std::vector<float>& actual,
                     const std::vector<float>& expected);

}  // namespace moe::files

#endif  // TESTS_IO_FILES_H_
