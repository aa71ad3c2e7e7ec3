// The plugin is loaded into programs that have no Highway or Abseil, or other
// versions of them. These replace the few functions that would need either.

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <limits>

#include "hwy/targets.h"
#include "moe/base/system.h"

// As for ggml's own buffers, only the system refuses memory.
moe::FreeMemory moe::FreeMemory::Physical(
    const std::filesystem::path& /*root*/) {
  return {std::numeric_limits<int64_t>::max(), ""};
}

#if HWY_ARCH_X86_64
namespace hwy {
namespace {

int64_t disabled_targets = 0;

}  // namespace

int64_t SupportedTargets() {
#define MOE_HAS(feature) (__builtin_cpu_supports(feature) != 0)
  const bool avx2 = MOE_HAS("avx2") && MOE_HAS("fma") && MOE_HAS("bmi") &&
                    MOE_HAS("bmi2") && MOE_HAS("f16c") && MOE_HAS("aes") &&
                    MOE_HAS("pclmul");
  const bool avx3 = avx2 && MOE_HAS("avx512f") && MOE_HAS("avx512vl") &&
                    MOE_HAS("avx512dq") && MOE_HAS("avx512bw") &&
                    MOE_HAS("avx512cd");
  const bool dl = avx3 && MOE_HAS("avx512vnni") && MOE_HAS("avx512vbmi") &&
                  MOE_HAS("avx512vbmi2") && MOE_HAS("avx512bitalg") &&
                  MOE_HAS("avx512vpopcntdq") && MOE_HAS("vpclmulqdq") &&
                  MOE_HAS("vaes") && MOE_HAS("gfni");
  const bool zen4 = dl && MOE_HAS("avx512bf16");
  const bool spr = zen4 && MOE_HAS("avx512fp16");
#undef MOE_HAS
  return (HWY_SSE2 | (avx2 ? HWY_AVX2 : 0) | (avx3 ? HWY_AVX3 : 0) |
          (dl ? HWY_AVX3_DL : 0) | (zen4 ? HWY_AVX3_ZEN4 : 0) |
          (spr ? HWY_AVX3_SPR : 0)) &
         ~disabled_targets;
}

ChosenTarget& GetChosenTarget() {
  static ChosenTarget chosen;
  return chosen;
}

void DisableTargets(int64_t targets) {
  disabled_targets = targets;
  GetChosenTarget().DeInit();
}

}  // namespace hwy
#endif  // HWY_ARCH_X86_64
