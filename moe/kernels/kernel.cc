#include "moe/kernels/kernel.h"

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "moe/kernels/cpu.h"

namespace moe {
namespace {

using Offer = void (*)(std::vector<Kernel>&);

std::vector<std::pair<std::string_view, Offer>>& Offers() {
  static auto* const kOffers =
      new std::vector<std::pair<std::string_view, Offer>>;
  return *kOffers;
}

}  // namespace

bool RegisterKernels(std::string_view format, Offer offer) {
  Offers().emplace_back(format, offer);
  return true;
}

std::optional<Kernel> Kernel::For(const Format& format) {
  std::vector<Kernel> kernels;
  for (const auto& [name, offer] : Offers()) {
    if (name == format.name()) offer(kernels);
  }
  std::optional<Kernel> best;
  for (const Kernel& kernel : kernels) {
    if (CanUse(kernel.needs) &&
        (!best || kernel.instruction > best->instruction)) {
      best = kernel;
    }
  }
  return best;
}

}  // namespace moe
