// Saving a model's folder.

#include <filesystem>
#include <memory>
#include <string>
#include <utility>

#include "moe/pretrained/folder_writer.h"
#include "moe/pretrained/packed_file.h"
#include "nanobind/stl/filesystem.h"
#include "nanobind/stl/string.h"
#include "python/binding/dense.h"
#include "python/binding/layer.h"
#include "python/binding/threads.h"

namespace moe::python {
namespace {

// Python may keep an object long after it is done with it.
struct Folder {
  FolderWriter& Open() const {
    if (writer == nullptr) throw nb::value_error("the folder is closed");
    return *writer;
  }

  std::unique_ptr<FolderWriter> writer;
};

template <typename Holder>
void Add(Folder& self, const std::string& name, Holder& holder,
         const std::string& parameter) {
  const Parameter* from = Take(holder.parameters().Find(parameter));
  self.Open().Add(name, {from->spec(), [from] { return from->OpenReader(); }});
}

}  // namespace

void BindFolders(nb::module_& module) {
  module.attr("PACKED_FILE_KEY") = kPackedFileKey;
  nb::class_<Folder>(module, "FolderWriter")
      .def("__init__",
           [](Folder* self, const std::filesystem::path& path) {
             auto writer = FolderWriter::Begin(path);
             CheckWritten(writer.status());
             new (self) Folder{*std::move(writer)};
           })
      .def_prop_ro("staging",
                   [](Folder& self) { return self.Open().staging().string(); })
      .def_prop_ro("packed_file",
                   [](Folder& self) { return self.Open().packed_file(); })
      .def("add", Add<Layer>, nb::keep_alive<1, 3>())
      .def("add", Add<Dense>, nb::keep_alive<1, 3>())
      // It keeps the interpreter lock, so that no write can begin meanwhile.
      .def("commit",
           [](Folder& self, int threads) {
             CheckWritten(self.Open().Commit(HostThreads(threads)));
           })
      .def("close", [](Folder& self) { self.writer.reset(); });
}

}  // namespace moe::python
