// Where Linux keeps the limits of a container or of a batch job.

#ifndef MOE_BASE_CONTROL_GROUPS_H_
#define MOE_BASE_CONTROL_GROUPS_H_

#include <filesystem>
#include <vector>

namespace moe {

// The folders of this process's control groups (v1 and v2) and of their
// ancestors, some of which may not exist. `root` holds `proc` and `sys`.
std::vector<std::filesystem::path> ControlGroups(
    const std::filesystem::path& root);

}  // namespace moe

#endif  // MOE_BASE_CONTROL_GROUPS_H_
