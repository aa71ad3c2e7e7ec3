#include "backends/highway/waves.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "moe/base/status.h"

namespace moe {
namespace {

void RunInWaves(Context& context, const GroupedProduct& all,
                absl::FunctionRef<void(const GroupedProduct&)> run) {
  const Arena::Scope scope(context.scratch());
  const std::span<const int64_t> whole = all.plan.offsets;
  const auto offsets = context.scratch().Allocate<int64_t>(std::ssize(whole));
  Plan plan = all.plan;
  plan.offsets = offsets;
  const absl::Status status = all.storage.pager()->ForEachWave(
      context, whole, [&](int64_t first, int64_t end) {
        for (size_t i = 0; i < whole.size(); ++i)
          offsets[i] = std::clamp(whole[i], whole[first], whole[end]);
        run({all.product, all.storage, all.order, all.bias, all.panels, plan,
             all.input, all.by});
      });
  if (!status.ok()) throw DeviceFailure(status);
}

}  // namespace

GroupedProduct::Waves WavesFor(const Storage& storage) {
  return storage.pager() == nullptr ? nullptr : RunInWaves;
}

}  // namespace moe
