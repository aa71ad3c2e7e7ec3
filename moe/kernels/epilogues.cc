#include "moe/kernels/epilogues.h"

#include <algorithm>
#include <cstdint>

#include "moe/kernels/panel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "moe/kernels/epilogues.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "moe/math/vector-inl.h"
#include "moe/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {
namespace {

// The functions here copy their arguments, which the stores could otherwise
// alias for all that the compiler knows.

void ActivateTile(const ActivationStage& shared_stage,
                  const TileSums& shared_sums) {
  const FloatTag d;
  const auto [activation, gated, hidden, pre] = shared_stage;
  const TileSums sums = shared_sums;
  const int64_t outputs = gated ? kHalfPanel : kPanel;
  const int64_t first_col = sums.panel * outputs;
  for (int64_t r = 0; r < sums.count; ++r) {
    const float* z = sums.values + r * kPanel;
    if (pre.present()) {
      void* kept = pre.At(sums.first + r, sums.panel * kPanel);
      ForEachVector(std::min(kPanel, pre.cols - sums.panel * kPanel),
                    [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
                      StoreFloats(hn::Load(d, z + i), pre.type, kept, i, lanes);
                    });
    }
    if (!hidden.present()) continue;
    void* out = hidden.At(sums.first + r, first_col);
    ForEachVector(std::min(outputs, hidden.cols - first_col),
                  [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
                    Floats unused = hn::Zero(d);
                    const Floats value =
                        gated
                            ? ActivateGated(activation, hn::Load(d, z + i),
                                            hn::Load(d, z + kHalfPanel + i),
                                            unused, unused)
                            : Activate(activation, hn::Load(d, z + i), unused);
                    StoreFloats(value, hidden.type, out, i, lanes);
                  });
  }
}

void GateWithTile(const Activation& shared_activation, const Tensor& shared_ups,
                  const TileSums& shared_sums) {
  const FloatTag d;
  const Activation activation = shared_activation;
  const Tensor ups = shared_ups;
  const TileSums sums = shared_sums;
  for (int64_t r = 0; r < sums.count; ++r) {
    float* up = ups.Row(sums.first + r) + sums.panel * kPanel;
    ForEachVector(
        std::min(kPanel, ups.cols - sums.panel * kPanel),
        [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
          Floats unused = hn::Zero(d);
          StoreSome(ActivateGated(activation,
                                  hn::Load(d, sums.values + r * kPanel + i),
                                  LoadSome(d, up + i, lanes), unused, unused),
                    d, up + i, lanes);
        });
  }
}

void ActivateTileBackward(const ActivationBackwardStage& shared_stage,
                          const TileSums& shared_sums) {
  const FloatTag d;
  const ActivationBackwardStage stage = shared_stage;
  const TileSums sums = shared_sums;
  const DType type = stage.pre.type;
  const int64_t first_col = sums.panel * kPanel;
  const int64_t real_cols = std::min(kPanel, stage.width - first_col);
  const int64_t first_pre_col = stage.gated ? 2 * first_col : first_col;
  for (int64_t r = 0; r < sums.count; ++r) {
    const int64_t row = sums.first + r;
    const Floats weight =
        hn::Set(d, stage.weights == nullptr ? 1 : stage.weights[row]);
    const void* pre = stage.pre.At(row, first_pre_col);
    void* grad_pre = stage.grad_pre.At(row, first_pre_col);
    Floats dot = hn::Zero(d);
    // The padding of a gated pre-activation is written too: a product reads it.
    const int64_t cols =
        stage.gated ? RoundUp(real_cols, kHalfPanel) : real_cols;
    ForEachVector(cols, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
      const Floats grad = hn::Load(d, sums.values + r * kPanel + i);
      const Floats weighted_grad = hn::Mul(grad, weight);
      const int64_t at = stage.gated ? i + (i & kHalfPanel) : i;
      const Floats z = LoadFloats(type, pre, at, lanes);
      Floats slope = hn::Zero(d);
      Floats hidden = hn::Zero(d);
      if (stage.gated) {
        Floats by_up = hn::Zero(d);
        hidden = ActivateGated(stage.activation, z,
                               LoadFloats(type, pre, at + kHalfPanel, lanes),
                               slope, by_up);
        StoreFloats(hn::Mul(weighted_grad, by_up), type, grad_pre,
                    at + kHalfPanel, lanes);
      } else {
        hidden = Activate(stage.activation, z, slope);
      }
      StoreFloats(hn::Mul(weighted_grad, slope), type, grad_pre, at, lanes);
      dot = hn::MulAdd(grad, hidden, dot);
      if (stage.weighted_hidden.present() && i < real_cols) {
        StoreFloats(hn::Mul(hidden, weight), stage.weighted_hidden.type,
                    stage.weighted_hidden.At(row, first_col), i,
                    std::min(lanes, real_cols - i));
      }
    });
    stage.dots.Row(sums.panel)[row] = hn::ReduceSum(d, dot);
  }
}

void AddTileToTokens(const int32_t* tokens, const float* weights,
                     const Tensor& shared_y, const TileSums& shared_sums) {
  const FloatTag d;
  const Tensor y = shared_y;
  const TileSums sums = shared_sums;
  const int64_t cols = std::min(kPanel, y.cols - sums.panel * kPanel);
  for (int64_t r = 0; r < sums.count; ++r) {
    const Floats weight =
        hn::Set(d, weights == nullptr ? 1 : weights[sums.first + r]);
    float* out = y.Row(tokens[sums.first + r]) + sums.panel * kPanel;
    ForEachVector(cols, [&](int64_t i, int64_t lanes) MOE_VECTOR_LAMBDA {
      const Floats value = hn::Load(d, sums.values + r * kPanel + i);
      StoreSome(hn::MulAdd(weight, value, LoadSome(d, out + i, lanes)), d,
                out + i, lanes);
    });
  }
}

}  // namespace
}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe {

HWY_EXPORT(ActivateTile);
HWY_EXPORT(GateWithTile);
HWY_EXPORT(ActivateTileBackward);
HWY_EXPORT(AddTileToTokens);

void ActivateTile(const ActivationStage& stage, const TileSums& sums) {
  HWY_DYNAMIC_DISPATCH(ActivateTile)(stage, sums);
}

void GateWithTile(const Activation& activation, const Tensor& ups,
                  const TileSums& sums) {
  HWY_DYNAMIC_DISPATCH(GateWithTile)(activation, ups, sums);
}

void ActivateTileBackward(const ActivationBackwardStage& stage,
                          const TileSums& sums) {
  HWY_DYNAMIC_DISPATCH(ActivateTileBackward)(stage, sums);
}

void AddTileToTokens(const int32_t* tokens, const float* weights,
                     const Tensor& y, const TileSums& sums) {
  HWY_DYNAMIC_DISPATCH(AddTileToTokens)(tokens, weights, y, sums);
}

}  // namespace moe
#endif  // HWY_ONCE
