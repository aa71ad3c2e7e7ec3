// Linked in place of the backend by a build without CUDA.

#include "moe/plugin/backend.h"

namespace moe {
namespace {

[[maybe_unused]] const bool kExplained =
    Registry<Backend>::Global().ExplainAbsence(
        "cuda",
        "this build has no \"cuda\" backend: build moekit with --config=cuda, "
        "or its wheel with MOEKIT_CUDA=1");

}  // namespace
}  // namespace moe
