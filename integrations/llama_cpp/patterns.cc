#include "integrations/llama_cpp/patterns.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <optional>
#include <string_view>
#include <utility>

#include "integrations/llama_cpp/buffers.h"
#include "integrations/llama_cpp/host.h"
#include "integrations/llama_cpp/packed_weight.h"

namespace moe::ggml {
namespace {

using enum Operation;

bool Is(const Node* node, Operation operation) {
  return node != nullptr && TheHost().OperationOf(*node) == operation;
}

bool HasFloatRows(const Node& node) {
  return node.type == kF32 && node.stride[0] == sizeof(float);
}

bool ClaimsProduct(const Node& node) {
  const Node& weight = *node.inputs[0];
  const Node& x = *node.inputs[1];
  if (!IsInPackedBuffer(weight) || !PackedWeight::Suits(weight) ||
      !HasFloatRows(x) || !HasEvenRows(node)) {
    return false;
  }
  // llama.cpp asks with an empty buffer where to load a weight. A few rows
  // would fill a panel mostly with zeros, but an adapter's come without asking.
  if (TheHost().size_of(weight.buffer) == 0 && weight.length[1] < kPanel / 2)
    return false;
  // Any further inputs are scales.
  const int inputs = Is(&node, kProduct) ? 2 : 3;
  if (std::any_of(node.inputs + inputs, std::end(node.inputs), std::identity()))
    return false;
  if (Is(&node, kProduct)) return weight.length[2] == 1;
  const Node& ids = *node.inputs[2];
  return HasEvenRows(x) && ids.type == kI32 &&
         (x.length[1] == 1 || x.length[1] == ids.length[0]);
}

std::optional<Activation> ActivationOf(const Node& unit) {
  const std::string_view name = TheHost().gated_unit_name(unit.arguments[0]);
  using enum Activation::Function;
  if (name == "SWIGLU") return Activation{kSilu};
  if (name == "GEGLU") return Activation{kGeluTanh};
  if (name == "REGLU") return Activation{kRelu};
  if (name != "SWIGLU_OAI") return std::nullopt;
  const auto limit = std::bit_cast<float>(unit.arguments[3]);
  return Activation{.function = kSilu,
                    .silu_slope = std::bit_cast<float>(unit.arguments[2]),
                    .gate_limit = limit,
                    .up_limit = limit,
                    .up_offset = 1};
}

// A claimed product, with or without a bias.
bool IsProjection(const Node* node) {
  if (Is(node, kExpertBias)) node = node->inputs[0];
  return IsProduct(*node) && ClaimsProduct(*node);
}

// Outputs of experts, [outputs, slots, tokens], times a weight for each.
bool IsWeighing(const Node* node) {
  if (!Is(node, kMultiply) || Is(node->inputs[0], kProduct)) return false;
  const Node& weights = *node->inputs[1];
  return IsProjection(node->inputs[0]) && weights.type == kF32 &&
         weights.length[0] == 1 &&
         std::equal(weights.length + 1, weights.length + 4, node->length + 1);
}

// How many of the operations in the whole graph read `node`.
int ReadersOf(const Graph& graph, const Node* node) {
  size_t slot = (reinterpret_cast<uintptr_t>(node) >> 4) % graph.slots;
  for (size_t tries = 0; tries < graph.slots; ++tries) {
    if ((graph.slot_is_taken[slot / 32] >> slot % 32 & 1) == 0) break;
    if (graph.slot_nodes[slot] == node) return graph.readers[slot];
    slot = (slot + 1) % graph.slots;
  }
  return -1;
}

class Matcher {
 public:
  Matcher(const Graph& graph, int first) : graph_(graph), next_(first) {}

  std::optional<GatedNetwork> Match() {
    GatedNetwork network;
    const Node* unit = TakeHidden(network);
    if (unit == nullptr) return std::nullopt;
    network.result = TakeProjection(network.down);
    if (network.result == nullptr || !IsInner(unit, 1)) return std::nullopt;
    const Node& down = *network.down.product;
    if (down.inputs[1] != unit ||
        down.inputs[2] != network.gate.product->inputs[2]) {
      return std::nullopt;
    }
    network.end = next_;
    if (const Node* weighing = Take(kMultiply)) TakeSum(*weighing, network);
    return network;
  }

 private:
  // The next node with work, if it has this operation.
  const Node* Take(Operation operation) {
    int index = next_;
    while (index < graph_.node_count && Is(graph_.nodes[index], kView)) ++index;
    if (index == graph_.node_count) return nullptr;
    const Node* node = graph_.nodes[index];
    if (!Is(node, operation) || !HasWork(*node)) return nullptr;
    next_ = index + 1;
    return node;
  }

  bool IsInner(const Node* node, int64_t readers) const {
    return (node->flags & Node::kIsOutput) == 0 && graph_.readers != nullptr &&
           ReadersOf(graph_, node) == readers;
  }

  // Returns its last node.
  const Node* TakeProjection(Projection& projection) {
    const Node* product = Take(kExpertProduct);
    if (product == nullptr) product = Take(kProduct);
    if (product == nullptr || !HasEvenRows(*product->inputs[1])) return nullptr;
    projection.product = product;
    const Node* sum = Take(kExpertBias);
    if (sum == nullptr) return product;
    const Node& bias = *sum->inputs[1];
    projection.bias = reinterpret_cast<const float*>(bias.data);
    const bool fits = sum->inputs[0] == product && IsInner(product, 1) &&
                      sum->inputs[2] == product->inputs[2] &&
                      HasFloatRows(bias) && HasEvenRows(*sum) &&
                      bias.length[1] == product->inputs[0]->length[2] &&
                      bias.stride[1] == bias.length[0] * sizeof(float);
    return fits ? sum : nullptr;
  }

  // Whether `view` is the half of each row of `whole` from output `first`.
  bool IsHalf(const Node* view, const Node* whole, int64_t first) const {
    return view != nullptr && view->inputs[0] == whole && Is(view, kView) &&
           IsInner(view, 1) && view->view_offset == first * sizeof(float) &&
           2 * view->length[0] == whole->length[0] &&
           std::equal(view->length + 1, view->length + 4, whole->length + 1) &&
           std::equal(view->stride, view->stride + 3, whole->stride);
  }

  // The gate, the up and their activation, which it returns.
  const Node* TakeHidden(GatedNetwork& network) {
    const Node* gate = TakeProjection(network.gate);
    if (gate == nullptr) return nullptr;
    const Node* unit = Take(kGatedUnit);
    if (unit != nullptr) {  // One matrix holds both.
      const int64_t width = unit->length[0];
      network.up = {network.gate.product, nullptr, width};
      if (network.gate.bias != nullptr || width % kPanel != 0 ||
          !IsInner(gate, 2) || !IsHalf(unit->inputs[0], gate, 0) ||
          !IsHalf(unit->inputs[1], gate, width)) {
        return nullptr;
      }
    } else {
      const Node* up = TakeProjection(network.up);
      if (up == nullptr || (unit = Take(kGatedUnit)) == nullptr) return nullptr;
      if (unit->inputs[0] == up) {
        std::swap(gate, up);
        std::swap(network.gate, network.up);
      }
      const auto& inputs = network.gate.product->inputs;
      if (unit->inputs[0] != gate || unit->inputs[1] != up ||
          !IsInner(gate, 1) || !IsInner(up, 1) ||
          !std::equal(inputs + 1, inputs + 3, network.up.product->inputs + 1)) {
        return nullptr;
      }
    }
    const std::optional<Activation> activation = ActivationOf(*unit);
    if (!activation) return nullptr;
    network.activation = *activation;
    return unit;
  }

  // Whether `view` is [outputs, tokens] for one slot of `all`.
  bool IsSlot(const Node* view, const Node& all, int64_t slot) const {
    return view->inputs[0] == &all && Is(view, kView) && IsInner(view, 1) &&
           view->data == all.data + slot * all.stride[1] &&
           view->length[0] == all.length[0] &&
           view->length[1] == all.length[2] && view->length[2] == 1 &&
           view->stride[1] == all.stride[2];
  }

  // Leaves `network` as it is unless every slot is weighed and added in turn.
  void TakeSum(const Node& weighing, GatedNetwork& network) {
    const int64_t slots = weighing.length[1];
    if (weighing.inputs[0] != network.result || !IsWeighing(&weighing) ||
        slots < 2 || !IsInner(network.result, 1) ||
        !IsInner(&weighing, slots)) {
      return;
    }
    const Node* sum = nullptr;
    for (int64_t slot = 1; slot < slots; ++slot) {
      const Node* add = Take(kAdd);
      if (add == nullptr || !IsSlot(add->inputs[1], weighing, slot)) return;
      if (slot == 1 ? !IsSlot(add->inputs[0], weighing, 0)
                    : add->inputs[0] != sum || !IsInner(sum, 1)) {
        return;
      }
      sum = add;
    }
    if (!HasEvenRows(*sum)) return;
    network.weights = weighing.inputs[1];
    network.result = sum;
    network.end = next_;
  }

  const Graph& graph_;
  int next_;
};

}  // namespace

bool HasWork(const Node& node) {
  return !Is(&node, kView) && (node.flags & Node::kIsWanted) != 0 &&
         std::ranges::count(node.length, 0) == 0;
}

bool IsProduct(const Node& node) {
  return Is(&node, kProduct) || Is(&node, kExpertProduct);
}

bool HasEvenRows(const Node& node) {
  size_t next = 0;
  for (int i = 1; i < 4; ++i) {
    if (node.length[i] == 1) continue;
    if (next != 0 && node.stride[i] != next) return false;
    next = node.stride[i] * node.length[i];
  }
  return HasFloatRows(node);
}

bool Claims(const Node& node) {
  switch (TheHost().OperationOf(node)) {
    case kView:  // ggml stops if no backend has a tensor's buffer.
      return IsInPackedBuffer(*node.Whole());
    case kProduct:
    case kExpertProduct:
    case kExpertBias:
      return IsProjection(&node);
    case kGatedUnit:
      return IsProjection(node.inputs[0]->Whole()) &&
             ActivationOf(node).has_value();
    case kMultiply:
      return IsWeighing(&node);
    case kAdd:
      return IsWeighing(node.inputs[1]->viewed);
    case kOther:
      break;
  }
  return false;
}

std::optional<GatedNetwork> MatchGatedNetwork(const Graph& graph, int first) {
  return Matcher(graph, first).Match();
}

}  // namespace moe::ggml
