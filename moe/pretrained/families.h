// The model families that moekit opens, each a row of JSON in families.cc.
//
// A row has these members, all optional:
//   like      the row that it amends, member by member; null removes a member
//   refuse    why the family cannot be opened
//   router    options of the router,
//   experts   of all experts,
//   routed    of the routed experts alone,
//   shared    and of the shared ones alone. "$key" stands for that value of
//             config.json, and "?key" for whether it is set.
//   defaults  values for keys that config.json lacks, as in transformers
//   choices   key -> valid value -> what that value amends in the row
//   assumes   key -> the only value that config.json may give it. For keys
//             that other families or engines read; one with a default is exempt
//   leftovers spelling -> the value that the publisher left beside the one that
//             transformers reads, and which yields to it
//   architecture  the class by which a config with no model_type is known
//   width     the key of the experts' width
//   shared_size   "count": config.json counts experts of the routed width;
//                 "width": it gives the width; "one": one of the routed width;
//                 "stored": the tensors give the width
//   average   the output is the mean of the routed and the shared part
//   names     tensor names, after the layer's prefix and `block`; "../" leaves
//             the block. `experts` and `shared_layout` name layouts.
//             `image_bias` is left unread, so all tokens are routed as text.

#ifndef MOE_PRETRAINED_FAMILIES_H_
#define MOE_PRETRAINED_FAMILIES_H_

#include <string>
#include <string_view>
#include <vector>

#include "json/value.h"

namespace moe::pretrained {

// The `model_type`s that open, sorted.
std::vector<std::string> FamilyNames();

// The `model_type` for an entry of `architectures`, or an empty string.
std::string FamilyOfArchitecture(const Json::Value& architecture);

// The row with all that it inherits, or null.
Json::Value FindFamily(const std::string& model_type);

// Merges `patch` into `row`, in depth.
void Amend(Json::Value& row, const Json::Value& patch);

// Every spelling of a key of config.json, `key` first.
std::vector<std::string> SpellingsOf(std::string_view key);

}  // namespace moe::pretrained

#endif  // MOE_PRETRAINED_FAMILIES_H_
