// A layer whose logits are its input, for testing routers on chosen logits.

#ifndef TESTS_ROUTERS_PROBE_H_
#define TESTS_ROUTERS_PROBE_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "moe/layer/layer.h"
#include "tests/kit/matchers.h"
#include "tests/kit/trial.h"

namespace moe::kit {

using Floats = std::vector<float>;
using Ids = std::vector<int32_t>;

class Probe {
 public:
  // `router` is the members of the config's section of that name.
  Probe(int64_t experts, std::string_view router)
      : layer(MoELayer::FromJson(
                  absl::StrCat(R"({"d_model": )", experts,
                               R"(, "experts": {"hidden": 3, "count": )",
                               experts, R"(}, "router": {)", router, "}}"))
                  .value()) {
    Floats identity(experts * experts);
    for (int64_t i = 0; i < experts; ++i) identity[i * experts + i] = 1;
    Set("router.weight", identity);
  }

  void Set(std::string_view name, const Floats& values) {
    EXPECT_OK(SetParameter(layer, name, values));
  }
  Floats Get(std::string_view name) const {
    return layer.parameters().Find(name).value()->ToFloats();
  }

  absl::Status TryRoute(const Floats& logits) {
    const int64_t experts = layer.routing_choices();
    batch.x = {logits.data(), std::ssize(logits) / experts, experts};
    return layer.Route(context_, batch, cache);
  }
  // `logits` is [T, E].
  OwnedRouting Route(const Floats& logits) {
    EXPECT_OK(TryRoute(logits));
    return OwnedRouting(cache.routing());
  }

  MoELayer layer;
  Batch batch;  // Its other members go with each call.
  Cache cache;

 private:
  Context context_{2};
};

inline auto Near(const Floats& expected, float tolerance = 1e-5) {
  return ::testing::Pointwise(::testing::FloatNear(tolerance), expected);
}

}  // namespace moe::kit

#endif  // TESTS_ROUTERS_PROBE_H_
