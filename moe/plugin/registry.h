// Plugins by name: one registry for each interface (Router, Expert, Backend).
// Plugins add themselves through the MOE_REGISTER_* macros. Thread-safe.

#ifndef MOE_PLUGIN_REGISTRY_H_
#define MOE_PLUGIN_REGISTRY_H_

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "moe/base/names.h"
#include "moe/base/status.h"

namespace moe {

// `Interface` has a type `Setup`, which its constructors take, and a `kKind`.
template <typename Interface>
class Registry {
 public:
  using Factory = std::unique_ptr<Interface> (*)(typename Interface::Setup&);

  struct Entry {
    std::string summary;
    Factory create;
  };

  static Registry& Global() {
    static absl::NoDestructor<Registry> registry;
    return *registry;
  }

  // A second plugin of the same name is an error. Registration at start-up has
  // nobody to tell, so Find() then refuses that name too.
  absl::Status Add(const std::string& name, Entry entry) {
    const std::lock_guard lock(mutex_);
    const auto [position, added] = entries_.try_emplace(name, std::move(entry));
    if (added) return absl::OkStatus();
    position->second = absl::AlreadyExistsError(absl::StrCat(
        "the ", Interface::kKind, " \"", name, "\" is registered twice"));
    return position->second.status();
  }

  template <typename Plugin>
  bool Add(const std::string& name, const std::string& summary) {
    const Factory create =
        [](typename Interface::Setup& setup) -> std::unique_ptr<Interface> {
      return std::make_unique<Plugin>(setup);
    };
    return Add(name, {summary, create}).ok();
  }

  // For a plugin that this build leaves out: what Find() tells who asks for it.
  bool ExplainAbsence(const std::string& name, const std::string& advice) {
    const std::lock_guard lock(mutex_);
    return absent_.try_emplace(name, advice).second;
  }

  // An unknown name lists the valid ones.
  absl::StatusOr<Entry> Find(std::string_view name) const {
    {
      const std::lock_guard lock(mutex_);
      if (const auto found = entries_.find(name); found != entries_.end())
        return found->second;
      if (const auto found = absent_.find(name); found != absent_.end()) {
        return absl::FailedPreconditionError(found->second);
      }
    }
    return absl::NotFoundError(UnknownName(Interface::kKind, name, Names()));
  }

  // Sorted.
  std::vector<std::string> Names() const {
    const std::lock_guard lock(mutex_);
    std::vector<std::string> names;
    names.reserve(entries_.size());
    for (const auto& [name, entry] : entries_) names.push_back(name);
    return names;
  }

 private:
  mutable std::mutex mutex_;
  std::map<std::string, absl::StatusOr<Entry>, std::less<>> entries_;
  std::map<std::string, std::string, std::less<>> absent_;
};

}  // namespace moe

#define MOE_REGISTER(Interface, Plugin, name, summary)                   \
  [[maybe_unused]] static const bool MOE_CONCAT(kRegistered, __LINE__) = \
      ::moe::Registry<Interface>::Global().Add<Plugin>(name, summary)

#endif  // MOE_PLUGIN_REGISTRY_H_
