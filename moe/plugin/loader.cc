#include "moe/plugin/loader.h"

#include <dlfcn.h>
#include <link.h>

#include <filesystem>
#include <fstream>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "moe/base/status.h"
#include "moe/plugin/library.h"

namespace moe {
namespace {

using Additions = std::vector<std::function<absl::Status()>>;

// The dynamic linker dies of SIGBUS on a file that was cut short.
absl::Status CheckIsWhole(const std::filesystem::path& path) {
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(path, error);
  if (error) return absl::NotFoundError(error.message());
  ElfW(Ehdr) header{};
  std::ifstream(path, std::ios::binary)
      .read(reinterpret_cast<char*>(&header), sizeof header);
  const bool is_elf = std::string_view(reinterpret_cast<char*>(header.e_ident),
                                       SELFMAG) == ELFMAG;
  if (is_elf && header.e_shoff + header.e_shnum * sizeof(ElfW(Shdr)) > size) {
    return absl::DataLossError("the file is cut short");
  }
  return absl::OkStatus();
}

template <typename Interface>
absl::Status ListAdditions(const Registry<Interface>& theirs,
                           Additions& additions) {
  Registry<Interface>& ours = Registry<Interface>::Global();
  for (const std::string& name : theirs.Names()) {
    MOE_ASSIGN_OR_RETURN(const auto entry, theirs.Find(name));
    const auto known = ours.Find(name);
    if (absl::IsNotFound(known.status())) {
      additions.emplace_back([=, &ours] { return ours.Add(name, entry); });
    } else if (known.ok() && known->create == entry.create) {
      additions.emplace_back(absl::OkStatus);  // The same file again.
    } else {
      return absl::AlreadyExistsError(absl::StrCat(
          "there is already a ", Interface::kKind, " named \"", name, "\""));
    }
  }
  return absl::OkStatus();
}

absl::Status ListFormats(const Registries& theirs, Additions& additions) {
  for (const std::string& name : theirs.format_names()) {
    const std::optional<Format> format = theirs.format_named(name);
    if (!format) {
      return Invalid("the format \"", name,
                     "\" cannot be used: ", theirs.format_problem(name));
    }
    if (!format->quantized()) continue;  // Every library has the floats.
    const std::optional<Format> known = Format::FromName(name);
    if (known && &known->definition() != &format->definition()) {
      return absl::AlreadyExistsError(
          absl::StrCat("there is already a format named \"", name, "\""));
    }
    additions.emplace_back([=] {
      if (!known) RegisterFormat(format->definition());
      return absl::OkStatus();
    });
  }
  return absl::OkStatus();
}

template <typename Function>
absl::StatusOr<Function*> FindExport(void* library, const char* name) {
  if (void* address = dlsym(library, name)) {
    return reinterpret_cast<Function*>(address);
  }
  return Invalid(
      "this library is not a plugin; build it with moe_plugin(loadable = "
      "True)");
}

absl::StatusOr<Registries> Open(const std::filesystem::path& path) {
  MOE_RETURN_IF_ERROR(CheckIsWhole(path));
  // A bare name would be looked for among the system's libraries.
  void* library = dlopen(("." / path).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return Invalid("cannot load it: ", dlerror());
  MOE_ASSIGN_OR_RETURN(auto* const version,
                       FindExport<decltype(moe_plugin_interface_version)>(
                           library, "moe_plugin_interface_version"));
  if (std::string_view(version()) != InterfaceVersion()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "it was built for interface version ", version(), ", but this is ",
        InterfaceVersion(), "; rebuild it against this version of moekit"));
  }
  MOE_ASSIGN_OR_RETURN(auto* const get_registries,
                       FindExport<decltype(moe_plugin_registries)>(
                           library, "moe_plugin_registries"));
  Registries registries{};
  get_registries(&registries);
  return registries;
}

absl::Status Load(const std::filesystem::path& path) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  MOE_ASSIGN_OR_RETURN(const Registries theirs, Open(path));
  Additions additions;
  MOE_RETURN_IF_ERROR(ListAdditions(*theirs.routers, additions));
  MOE_RETURN_IF_ERROR(ListAdditions(*theirs.experts, additions));
  MOE_RETURN_IF_ERROR(ListAdditions(*theirs.backends, additions));
  MOE_RETURN_IF_ERROR(ListFormats(theirs, additions));
  if (additions.empty()) {
    return Invalid(
        "it registers no router, expert, backend or format; is "
        "MOE_REGISTER_ROUTER "
        "missing?");
  }
  for (const auto& add : additions) MOE_RETURN_IF_ERROR(add());
  return absl::OkStatus();
}

}  // namespace

absl::Status LoadPlugin(const std::filesystem::path& path) {
  return Within(path.string(), Load(path));
}

}  // namespace moe
