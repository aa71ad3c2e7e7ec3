// Turns one MoE block of a checkpoint into a moekit layer, from headers alone.

#ifndef MOE_PRETRAINED_READ_BLOCK_H_
#define MOE_PRETRAINED_READ_BLOCK_H_

#include <cstdint>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "json/value.h"
#include "moe/io/stored_layer.h"
#include "moe/pretrained/block.h"
#include "moe/pretrained/model_config.h"
#include "moe/pretrained/model_weights.h"
#include "moe/pretrained/schemes.h"

namespace moe::pretrained {

inline constexpr int64_t kMostLayers = 4096;

// Whether the block has a router or routed experts. `names` is the family's.
bool IsSparse(const Block& block, const Json::Value& names);

// The files that ReadBlock may open.
std::set<std::string> ShardsOf(const Block& block, const Json::Value& names);

absl::StatusOr<StoredLayer> ReadBlock(const ModelConfig& model,
                                      const Schemes& schemes, int64_t layer,
                                      Block block);

absl::StatusOr<RoutedExperts> ReadRoutedExperts(const ModelConfig& model,
                                                const Schemes& schemes,
                                                int64_t layer, Block block);

// Names the plainest of our routers that has the options that are in use.
void ChooseRouterType(Json::Value& router);

}  // namespace moe::pretrained

#endif  // MOE_PRETRAINED_READ_BLOCK_H_
