// What happens to a tile's sums while they are still in L1.

#ifndef MOE_KERNELS_EPILOGUES_H_
#define MOE_KERNELS_EPILOGUES_H_

#include <cstdint>

#include "moe/base/tensor.h"
#include "moe/math/activation.h"

namespace moe {

// Rows `first` to `first + count` of a plan, for one panel of outputs.
struct TileSums {
  float* values;  // [count, 64]
  int64_t first;
  int64_t count;
  int64_t panel;
};

// A gated pre-activation keeps the order of the panels: 32 gates, their 32 ups.
struct ActivationStage {
  Activation activation;
  bool gated;
  Tensor hidden;
  Tensor pre;  // May be absent.
};

void ActivateTile(const ActivationStage& stage, const TileSums& sums);

// For gates and ups in separate matrices. The sums are the gates, and `ups`,
// which is f32, becomes the hidden values.
void GateWithTile(const Activation& activation, const Tensor& ups,
                  const TileSums& sums);

// The sums are G = grad_y . W_down, so the gradient of a row's weight is
// <G, hidden> and nothing is divided by a weight.
struct ActivationBackwardStage {
  Activation activation;
  bool gated;
  int64_t width;         // Of the hidden values.
  const float* weights;  // Of each row; null means 1.
  ConstTensor pre;
  Tensor grad_pre;
  Tensor weighted_hidden;  // May be absent.
  Tensor dots;  // [panels, rows], f32: each panel's part of <G, hidden>.
};

void ActivateTileBackward(const ActivationBackwardStage& stage,
                          const TileSums& sums);

// y[tokens[r]] += weights[r] * sums[r]. Null weights mean 1.
void AddTileToTokens(const int32_t* tokens, const float* weights,
                     const Tensor& y, const TileSums& sums);

}  // namespace moe

#endif  // MOE_KERNELS_EPILOGUES_H_
