// Which of a graph's operations the plugin claims, and which of those together
// are a gated network that it can run as one.

#ifndef INTEGRATIONS_LLAMA_CPP_PATTERNS_H_
#define INTEGRATIONS_LLAMA_CPP_PATTERNS_H_

#include <cstdint>
#include <optional>

#include "integrations/llama_cpp/ggml_abi.h"
#include "moe/math/activation.h"

namespace moe::ggml {

// Products with packed weights, and what may be fused with them. If that turns
// out not to be possible, ggml's CPU backend can compute the latter.
bool Claims(const Node& node);

// Whether a node has anything to compute.
bool HasWork(const Node& node);
bool IsProduct(const Node& node);
// Whether its rows, through all dimensions, are evenly spaced f32.
bool HasEvenRows(const Node& node);

// Some of the outputs of a product, whose inputs are its weights, its input
// and, for experts, their ids.
struct Projection {
  const Node* product = nullptr;
  const float* bias = nullptr;
  int64_t first_output = 0;
};

// down(activation(gate(x), up(x))), dense or with experts.
struct GatedNetwork {
  Projection gate;
  Projection up;
  Activation activation;
  Projection down;
  // If not null, the experts' outputs are summed with these weights.
  const Node* weights = nullptr;
  const Node* result = nullptr;
  int end = 0;  // The index of the node that follows it.
};

// The one that starts at node `first`, if nothing else reads its inner nodes.
std::optional<GatedNetwork> MatchGatedNetwork(const Graph& graph, int first);

}  // namespace moe::ggml

#endif  // INTEGRATIONS_LLAMA_CPP_PATTERNS_H_
