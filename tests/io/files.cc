#include "tests/io/files.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <limits>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "moe/io/safetensors_writer.h"

namespace moe::files {
namespace {

namespace fs = std::filesystem;

void Require(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

}  // namespace

fs::path NewFolder() {
  const char* root = std::getenv("TEST_TMPDIR");
  std::string name =
      (root != nullptr ? root : fs::temp_directory_path()) / "XXXXXX";
  if (mkdtemp(name.data()) == nullptr)
    throw std::runtime_error("cannot create " + name);
  return name;
}

std::string Read(const fs::path& path) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

void Write(const fs::path& path, std::string_view content) {
  fs::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary) << content;
}

std::vector<std::string> List(const fs::path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder))
    names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

std::string Framed(std::string_view header, std::string_view data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length)
      .append(header)
      .append(data);
}

RawTensor RawTensor::Floats(Shape shape, const std::vector<float>& values) {
  return {ElementType::kF32,
          std::move(shape),
          {reinterpret_cast<const char*>(values.data()),
           values.size() * sizeof(float)}};
}

RawTensors ReadTensors(const fs::path& path) {
  const SafetensorsReader reader = SafetensorsReader::Open(path).value();
  RawTensors tensors;
  for (const auto& [name, tensor] : reader.tensors()) {
    RawTensor& raw = tensors[name] = {tensor.type, tensor.shape,
                                      std::string(tensor.bytes, ' ')};
    Require(tensor.Read(0, tensor.size(), raw.bytes.data()));
  }
  return tensors;
}

void WriteTensors(const fs::path& path, const RawTensors& tensors,
                  const std::map<std::string, std::string>& metadata) {
  SafetensorsWriter writer;
  for (const auto& [key, value] : metadata) writer.SetMetadata(key, value);
  for (const auto& [name, raw] : tensors) {
    writer.Add(name, raw.type, raw.shape,
               [&bytes = raw.bytes](OutputFile& file) {
                 return file.Write(bytes.data(), std::ssize(bytes));
               });
  }
  Require(writer.Write(path));
}

std::vector<float> Values(const fs::path& path, std::string_view name) {
  return SafetensorsReader::Open(path)
      .value()
      .Get(name)
      .value()
      .Floats()
      .value();
}

double RelativeError(const std::vector<float>& actual,
                     const std::vector<float>& expected) {
  constexpr double kWorst = std::numeric_limits<double>::infinity();
  if (actual.size() != expected.size()) return kWorst;
  float difference = 0;
  float largest = std::numeric_limits<float>::min();
  for (size_t i = 0; i < actual.size(); ++i) {
    if (std::isnan(actual[i] - expected[i])) return kWorst;
    difference = std::max(difference, std::abs(actual[i] - expected[i]));
    largest = std::max(largest, std::abs(expected[i]));
  }
  return difference / largest;
}

}  // namespace moe::files
