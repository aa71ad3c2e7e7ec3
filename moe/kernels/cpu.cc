#include "moe/kernels/cpu.h"

#include <algorithm>
#include <atomic>
#include <cctype>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "moe/kernels/cpu.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "hwy/highway.h"

#if HWY_ARCH_ARM_A64
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace moe::HWY_NAMESPACE {
namespace {

int64_t Target() { return HWY_TARGET; }

}  // namespace
}  // namespace moe::HWY_NAMESPACE

#if HWY_ONCE
namespace moe {

HWY_EXPORT(Target);

namespace {

struct InstructionSet {
  std::string name;
  int64_t target;
  CpuFeatures features;
  // Whether Highway, left alone or told only its target, should mean this one.
  bool usual = true;
};

// The best first.
std::vector<InstructionSet> VariantsOf(int64_t target) {
  std::string name = hwy::TargetName(target);
  for (char& letter : name) letter = static_cast<char>(std::tolower(letter));
  std::vector<InstructionSet> sets;
#if HWY_ARCH_X86
  // On a CPU that has more, a lower target stands in for an older CPU.
  if (target == HWY_AVX2 && __builtin_cpu_supports("avxvnni") != 0) {
    sets.push_back({"avx_vnni", target, kHasByteDot,
                    __builtin_cpu_supports("avx512bw") == 0});
  }
  if (target == HWY_AVX3 && __builtin_cpu_supports("avx512vnni") != 0) {
    sets.push_back({"avx3_vnni", target, kHasByteDot,
                    __builtin_cpu_supports("avx512vbmi2") == 0});
  }
  // Better targets have lower bits.
  sets.push_back({name, target,
                  (target <= HWY_AVX3_DL ? kHasByteDot : 0) |
                      (target <= HWY_AVX3_ZEN4 ? kHasBF16Dot : 0)});
#elif HWY_ARCH_ARM_A64
  const bool sve = (target & HWY_ALL_SVE) != 0;
  const uint64_t more = getauxval(AT_HWCAP2);
  const CpuFeatures bf16 =
      (more & (sve ? HWCAP2_SVEBF16 : HWCAP2_BF16)) != 0 ? kHasBF16Dot : 0;
  if (sve || (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) {
    if ((more & (sve ? HWCAP2_SVEI8MM : HWCAP2_I8MM)) != 0) {
      sets.push_back(
          {name + "_i8mm", target, kHasByteMatrix | kHasByteDot | bf16});
    }
    sets.push_back({name + "_dot", target, kHasByteDot | bf16});
  }
  if (!sve) sets.push_back({name, target, 0});
#else
  sets.push_back({name, target, 0});
#endif
  return sets;
}

const std::vector<InstructionSet>& AllSets() {
  static const auto* const kSets = [] {
    auto* sets = new std::vector<InstructionSet>;
#if HWY_TARGETS == HWY_STATIC_TARGET
    const int64_t targets[] = {HWY_STATIC_TARGET};  // Needs no library.
#else
    const std::vector<int64_t> targets = hwy::SupportedAndGeneratedTargets();
#endif
    for (const int64_t target : targets) {
      for (const InstructionSet& set : VariantsOf(target)) sets->push_back(set);
    }
    return sets;
  }();
  return *kSets;
}

std::atomic<const InstructionSet*> asked_for = nullptr;

InstructionSet InUse() {
  const int64_t target = HWY_DYNAMIC_DISPATCH(Target)();
  const InstructionSet* asked = asked_for;
  if (asked != nullptr && asked->target == target) return *asked;
  for (const InstructionSet& set : AllSets()) {
    if (set.target == target && set.usual) return set;
  }
  return VariantsOf(target).back();
}

}  // namespace

std::vector<std::string> InstructionSets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : AllSets()) names.push_back(set.name);
  return names;
}

bool UseInstructionSet(std::string_view name) {
  const std::vector<InstructionSet>& sets = AllSets();
  const auto found = name.empty()
                         ? sets.begin()
                         : std::ranges::find(sets, name, &InstructionSet::name);
  if (found == sets.end()) return false;
  asked_for = name.empty() ? nullptr : &*found;
#if HWY_TARGETS != HWY_STATIC_TARGET
  hwy::DisableTargets(found->target - 1);
#endif
  return true;
}

std::string InstructionSetName() { return InUse().name; }

bool CanUse(CpuFeatures features) {
  return (InUse().features & features) == features;
}

}  // namespace moe
#endif  // HWY_ONCE
