#include "integrations/llama_cpp/products.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "backends/highway/grouped_product.h"
#include "backends/highway/prepare.h"
#include "integrations/llama_cpp/packed_weight.h"
#include "moe/base/clear.h"

namespace moe::ggml {
namespace {

// Of a node that HasEvenRows.
Tensor RowsOf(const Node& node) {
  int first = 1;
  while (first < 3 && node.length[first] == 1) ++first;
  return {node.data, DType::kF32,
          node.length[1] * node.length[2] * node.length[3], node.length[0],
          static_cast<int64_t>(node.stride[first] / sizeof(float))};
}

// The elements at `first` and the dimension after it, side by side.
template <typename T>
std::span<T> Gathered(const Node& node, int first, Arena& scratch) {
  const int64_t slots = node.length[first];
  const std::span<T> all = scratch.Allocate<T>(slots * node.length[first + 1]);
  for (int64_t i = 0; i < std::ssize(all); ++i) {
    std::memcpy(&all[i],
                node.data + i % slots * node.stride[first] +
                    i / slots * node.stride[first + 1],
                sizeof(T));
  }
  return all;
}

// Which rows of ggml's tensors a product's rows are. It copies all that it
// reads, since ggml may give the same memory to a network's result.
struct Rows {
  // Dense.
  Rows(int64_t count, Arena& scratch)
      : plan(Plan::Dense(count, scratch)), inputs(plan), outputs(plan.tokens) {}

  Rows(Context& context, const Node& product, const Node* weights) {
    Arena& scratch = context.scratch();
    const Node& ids = *product.inputs[2];
    SlotRouting routing = {ids.length[0], Gathered<int32_t>(ids, 0, scratch)};
    if (weights != nullptr) {
      routing.weights = Gathered<float>(*weights, 1, scratch);
    } else {
      const auto ones = scratch.Allocate<float>(std::ssize(routing.experts));
      std::ranges::fill(ones, 1.0F);
      routing.weights = ones;
    }
    inputs = plan = Plan::FromSlots(context, routing,
                                    product.inputs[0]->length[2], scratch);
    const std::span<int32_t> slots = scratch.Allocate<int32_t>(plan.rows());
    for (int32_t slot = 0; slot < std::ssize(routing.experts); ++slot) {
      const int64_t row = plan.row_of_assignment[slot];
      if (row >= 0) slots[row] = slot;
    }
    outputs = slots;
    if (product.inputs[1]->length[1] > 1) inputs.tokens = slots;
  }

  // For a result with a row for each slot. An id of -1 leaves its row zero.
  void ClearUnusedSlots(Tensor y) const {
    for (int64_t slot = 0; slot < std::ssize(plan.row_of_assignment); ++slot) {
      if (plan.row_of_assignment[slot] < 0)
        std::fill_n(y.Row(slot), y.cols, 0.0F);
    }
  }

  Plan plan;
  Plan inputs;  // The same, with the rows of the input as its tokens.
  std::span<const int32_t> outputs;
};

// Stores row r of a product at `places[r]`, or at r if there are none.
class Storer final : public TileSink {
 public:
  explicit Storer(Tensor y, std::span<const int32_t> places = {})
      : y_(y), places_(places) {}

  void Expect(const TileSums& sums) const override {
    for (int64_t r = 0; r < sums.count; ++r)
      PrefetchBytes(Place(sums, r), kPanel * sizeof(float));
  }

  void Take(const TileSums& sums) const override {
    const int64_t cols = std::min(kPanel, y_.cols - sums.panel * kPanel);
    for (int64_t r = 0; r < sums.count; ++r)
      std::copy_n(sums.values + r * kPanel, cols, Place(sums, r));
  }

 private:
  float* Place(const TileSums& sums, int64_t r) const {
    const int64_t row = sums.first + r;
    return y_.Row(places_.empty() ? row : places_[row]) + sums.panel * kPanel;
  }

  Tensor y_;
  std::span<const int32_t> places_;
};

class Gater final : public TileSink {
 public:
  Gater(const Activation& activation, Tensor ups)
      : activation_(activation), ups_(ups) {}

  void Expect(const TileSums& sums) const override {
    Storer(ups_).Expect(sums);
  }
  void Take(const TileSums& sums) const override {
    GateWithTile(activation_, ups_, sums);
  }

 private:
  const Activation& activation_;
  Tensor ups_;
};

// `outputs` of a projection's outputs.
class Multiplier {
 public:
  Multiplier(const Projection& projection, int64_t outputs)
      : weight_(*PackedWeight::Of(*projection.product->inputs[0])),
        storage_(weight_.RowsFrom(projection.first_output)),
        order_(outputs, false),
        bias_(projection.bias) {}

  const InputLayout& layout() const { return weight_.product().input(); }

  ConstTensor Prepare(Context& context, const Plan& plan, ConstTensor x) const {
    return PrepareInput(context, layout(), x, plan.rows() * order_.panels());
  }

  GroupedProduct Of(const Plan& plan, ConstTensor prepared, By by) const {
    return {weight_.product(), storage_, order_,   bias_,
            order_.panels(),   plan,     prepared, by};
  }

 private:
  const PackedWeight& weight_;
  Storage storage_;
  PanelOrder order_;
  const float* bias_;
};

Rows RowsFor(Context& context, const Node& product, const Node* weights) {
  if (product.inputs[2] != nullptr) return {context, product, weights};
  return {RowsOf(product).rows, context.scratch()};
}

}  // namespace

void RunProduct(Context& context, const Node& product) {
  const Arena::Scope scope(context.scratch());
  const Node& input = *product.inputs[1];
  Tensor x = RowsOf(input);
  if (!HasEvenRows(input)) {
    x = context.scratch().AllocateTensor(DType::kF32, x.rows, x.cols);
    for (int64_t row = 0; row < x.rows; ++row) {
      const int64_t matrix = row / input.length[1];
      std::memcpy(x.Row(row),
                  input.data + row % input.length[1] * input.stride[1] +
                      matrix % input.length[2] * input.stride[2] +
                      matrix / input.length[2] * input.stride[3],
                  x.cols * sizeof(float));
    }
  }
  const Rows rows = RowsFor(context, product, nullptr);
  const Multiplier matrix({&product}, product.length[0]);
  matrix.Of(rows.inputs, matrix.Prepare(context, rows.plan, x), By::kToken)
      .ForEachTile(context, Storer(RowsOf(product), rows.outputs));
  rows.ClearUnusedSlots(RowsOf(product));
}

void RunGatedNetwork(Context& context, const GatedNetwork& network) {
  Arena& scratch = context.scratch();
  const Arena::Scope scope(scratch);
  const Node& first = *network.gate.product;
  const Rows rows = RowsFor(context, first, network.weights);
  const Tensor y = RowsOf(*network.result);
  const Tensor hidden =
      scratch.AllocateTensor(DType::kF32, rows.plan.rows(),
                             network.down.product->inputs[0]->length[0]);
  {
    const Arena::Scope inputs_scope(scratch);
    const Tensor x = RowsOf(*first.inputs[1]);
    const Multiplier up(network.up, hidden.cols);
    const Multiplier gate(network.gate, hidden.cols);
    ConstTensor prepared = up.Prepare(context, rows.plan, x);
    up.Of(rows.inputs, prepared, By::kToken)
        .ForEachTile(context, Storer(hidden));
    if (gate.layout() != up.layout())
      prepared = gate.Prepare(context, rows.plan, x);
    gate.Of(rows.inputs, prepared, By::kToken)
        .ForEachTile(context, Gater(network.activation, hidden));
  }
  const Multiplier down(network.down, y.cols);
  const GroupedProduct product =
      down.Of(rows.plan, down.Prepare(context, rows.plan, hidden), By::kRow);
  if (network.weights == nullptr) {
    product.ForEachTile(context, Storer(y, rows.outputs));
    return rows.ClearUnusedSlots(y);
  }
  Clear(context, y);
  product.SumInto(context, rows.plan.weights.data(), y);
}

}  // namespace moe::ggml
