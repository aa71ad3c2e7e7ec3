#include "backends/cuda/link.h"

namespace moe::cuda {
namespace {

[[maybe_unused]] const bool kLinked = (LinkBackend(), true);

}  // namespace
}  // namespace moe::cuda
