// What a downloader asks about a published model.

#include <cstdint>
#include <filesystem>
#include <optional>

#include "moe/pretrained/open_model.h"
#include "nanobind/stl/filesystem.h"
#include "nanobind/stl/optional.h"
#include "nanobind/stl/set.h"
#include "nanobind/stl/string.h"
#include "python/binding/layer.h"

namespace moe::python {

void BindPretrained(nb::module_& module) {
  module.def("check_model_config", [](const std::filesystem::path& folder) {
    Check(CheckModelConfig(folder));
  });
  module.def(
      "shards_of_layer",
      [](const std::filesystem::path& folder, std::optional<int64_t> index) {
        return Take(ShardsOfLayer(folder, index));
      },
      nb::arg(), nb::arg().none());
}

}  // namespace moe::python
