// A product over all the groups of a plan, spread over the threads. Each way of
// running it is a fixed number of parallel loops, whatever the number of
// groups. Where the product rotates its outputs, they are rotated back.

#ifndef BACKENDS_HIGHWAY_GROUPED_PRODUCT_H_
#define BACKENDS_HIGHWAY_GROUPED_PRODUCT_H_

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "moe/base/context.h"
#include "moe/kernels/panel_order.h"
#include "moe/kernels/product.h"
#include "moe/routing/plan.h"
#include "moe/weights/storage.h"

namespace moe {

struct GroupedProduct {
  // Calls `run` for parts of the product, in order, whose weights are in
  // memory.
  using Waves = void (*)(Context& context, const GroupedProduct& all,
                         absl::FunctionRef<void(const GroupedProduct&)> run);

  // Gives every tile of sums to `sink`. Tasks are (expert, rows, panels), so
  // one token or one hot expert still makes many.
  void ForEachTile(Context& context, const TileSink& sink) const;

  // y[t] += weights[r] * sums[r], in the order of the rows. Null weights
  // mean 1.
  void SumInto(Context& context, const float* weights, Tensor y) const;

  const Product& product;
  const Storage& storage;
  const PanelOrder& order;
  const float* bias;      // [groups, matrix rows], added to the sums; or null.
  int64_t panels;         // Of outputs.
  const Plan& plan;       // Its first offset need not be 0.
  ConstTensor input;      // From PrepareInput.
  By by;                  // What the input has a row for.
  Waves waves = nullptr;  // For paged storage.
};

}  // namespace moe

#endif  // BACKENDS_HIGHWAY_GROUPED_PRODUCT_H_
