// The instruction sets of this CPU. Each is one of Highway's targets, with any
// multiply instructions that Highway has no target for, such as AVX-VNNI.

#ifndef MOE_KERNELS_CPU_H_
#define MOE_KERNELS_CPU_H_

#include <string>
#include <string_view>
#include <vector>

#include "moe/kernels/instruction.h"

namespace moe {

// In lower case, the best first: "avx3_dl", "avx3_vnni", "avx3", "avx_vnni",
// "avx2" and so on.
std::vector<std::string> InstructionSets();

// For benchmarks and tests, while no layer is running. A matrix keeps the
// kernel that it was made with. "" restores the best. Returns false, and
// changes nothing, for a name that InstructionSets() lacks.
bool UseInstructionSet(std::string_view name);

std::string InstructionSetName();

// Whether the instruction set that is in use has all of `features`.
bool CanUse(CpuFeatures features);

}  // namespace moe

#endif  // MOE_KERNELS_CPU_H_
