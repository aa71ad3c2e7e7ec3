// Messages for a name that is not among the valid ones.

#ifndef MOE_BASE_NAMES_H_
#define MOE_BASE_NAMES_H_

#include <span>
#include <string>
#include <string_view>

namespace moe {

// For example: `unknown key "topk"; did you mean "top_k"? Valid: top_k, type`.
// The suggestion is the valid name at the smallest edit distance.
std::string UnknownName(std::string_view kind, std::string_view name,
                        std::span<const std::string> valid);

}  // namespace moe

#endif  // MOE_BASE_NAMES_H_
