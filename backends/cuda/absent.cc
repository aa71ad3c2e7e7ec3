// Linked in place of the backend by a build without CUDA.

#include "moe/plugin/backend.h"

namespace moe {
namespace {

[[maybe_unused]] const bool kExplained =
    Registry<Backend>::Global().ExplainAbsence(
        "cuda",
        "this build has no \"cuda\" backend: build moekit with --config=cuda");

}  // namespace
}  // namespace moe
