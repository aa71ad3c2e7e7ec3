// The fused gate: score, bias, groups, top-K and weights in one kernel, with a
// warp for each token. The lanes share the work on all E experts; the first
// does that on the K chosen, by the CPU's own formulas.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "backends/cuda/kernels/gpu_kernels.h"
#include "backends/cuda/kernels/launch.h"
#include "backends/cuda/kernels/plan_view.h"
#include "moe/math/scalar.h"
#include "moe/routing/gate_formulas.h"

namespace moe::cuda {
namespace {

struct GateView {
  explicit GateView(const TopKRule& gate)
      : gating(gate.gating),
        logits(gate.logits.Row(0)),
        stride(gate.logits.stride),
        selection_bias(DataOrNull(gate.selection_bias)),
        expert_scale(DataOrNull(gate.expert_scale)),
        experts(static_cast<int>(gate.logits.cols)),
        top_k(static_cast<int>(gate.top_k)),
        groups(gating.groups.limits() ? static_cast<int>(gating.groups.count)
                                      : 0),
        rounds(gate.weight_type == DType::kBF16) {}

  __device__ float ScaleOf(int expert) const {
    return expert_scale == nullptr ? gating.scale
                                   : gating.scale * expert_scale[expert];
  }

  Gating gating;
  const float* logits;
  int64_t stride;
  const float* selection_bias;
  const float* expert_scale;
  int experts;
  int top_k;
  int groups;  // 0 if they set no limit.
  bool rounds;
};

// exp(z - largest), and 1 if both are minus infinity.
__device__ float Power(float z, float largest) {
  return z == -INFINITY && largest == -INFINITY ? 1 : std::exp(z - largest);
}

// One token's scores, and the row functions of gate_formulas.h.
class TokenMath {
 public:
  // For a whole warp. The softmax's sum is taken only if `whole`.
  __device__ TokenMath(const GateView& gate, int64_t token, bool whole)
      : logits_(gate.logits + token * gate.stride) {
    if (!whole) return;
    for (int e = Lane(); e < gate.experts; e += kWarp) {
      largest_ = std::fmax(largest_, logits_[e]);
    }
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      largest_ =
          std::fmax(largest_, __shfl_xor_sync(kAllLanes, largest_, distance));
    }
    for (int e = Lane(); e < gate.experts; e += kWarp) {
      sum_ += Power(logits_[e], largest_);
    }
    sum_ = WarpSum(sum_);
  }

  __device__ const float* logits() const { return logits_; }

  __device__ float ScoreOf(Score score, int expert) const {
    return ScoreAmong(score, logits_[expert], largest_, sum_);
  }

  __device__ static void Scores(Score score, std::span<const float> logits,
                                std::span<float> scores) {
    float largest = -INFINITY;
    float sum = 0;
    if (score == Score::kSoftmax) {
      for (const float z : logits) largest = std::fmax(largest, z);
      for (const float z : logits) sum += Power(z, largest);
    }
    for (size_t i = 0; i < logits.size(); ++i) {
      scores[i] = ScoreAmong(score, logits[i], largest, sum);
    }
  }

  __device__ void SoftmaxAt(std::span<const int32_t> experts,
                            std::span<float> scores) const {
    for (size_t i = 0; i < experts.size(); ++i) {
      scores[i] = ScoreOf(Score::kSoftmax, experts[i]);
    }
  }

 private:
  __device__ static float ScoreAmong(Score score, float z, float largest,
                                     float sum) {
    if (score == Score::kSoftmax) return Power(z, largest) / sum;
    return score == Score::kSigmoid ? scalar::Logistic(z)
                                    : std::sqrt(gate_formulas::Softplus(z));
  }

  const float* logits_;
  float largest_ = -INFINITY;
  float sum_ = 0;
};

// Below the key of every value: marks one that has been chosen.
constexpr uint32_t kTaken = 0;
constexpr uint32_t kSignBit = 0x80000000;

// An integer with the exact order of the value, in which NaN is the largest.
__device__ uint32_t KeyOf(float value) {
  if (std::isnan(value)) return UINT32_MAX;
  const uint32_t bits = value == 0 ? 0 : __float_as_uint(value);
  return (bits & kSignBit) != 0 ? ~bits : bits | kSignBit;
}

__device__ float ValueOf(uint32_t key) {
  return __uint_as_float((key & kSignBit) != 0 ? key & ~kSignBit : ~key);
}

// For a whole warp: takes the largest key, or the first of equal ones, and
// returns its index. A lane touches only every 32nd key, from its own.
__device__ int TakeLargest(uint32_t* keys, int count) {
  uint32_t best = kTaken;
  uint32_t index = 0;
  for (int i = Lane(); i < count; i += kWarp) {
    if (keys[i] <= best) continue;
    best = keys[i];
    index = i;
  }
  const uint32_t largest = __reduce_max_sync(kAllLanes, best);
  const auto winner = static_cast<int>(
      __reduce_min_sync(kAllLanes, best == largest ? index : UINT32_MAX));
  if (winner % kWarp == Lane()) keys[winner] = kTaken;
  return winner;
}

// The sum of the `top` largest values. Each pass counts one distinct key.
__device__ float SumOfLargest(const uint32_t* keys, int count, int top) {
  float sum = 0;
  int64_t limit = int64_t{UINT32_MAX} + 1;
  for (int left = top < count ? top : count; left > 0;) {
    uint32_t best = kTaken;
    int copies = 0;
    for (int i = 0; i < count; ++i) {
      if (keys[i] >= limit || keys[i] < best) continue;
      copies = keys[i] == best ? copies + 1 : 1;
      best = keys[i];
    }
    for (; copies > 0 && left > 0; --copies, --left) sum += ValueOf(best);
    limit = best;
  }
  return sum;
}

// For a whole warp: gives the experts outside the best groups minus infinity.
__device__ void MaskGroups(const GateView& gate, uint32_t* keys,
                           uint32_t* group_keys) {
  const GroupLimit& limit = gate.gating.groups;
  const int size = gate.experts / gate.groups;
  __syncwarp();
  for (int group = Lane(); group < gate.groups; group += kWarp) {
    group_keys[group] = KeyOf(SumOfLargest(keys + int64_t{group} * size, size,
                                           static_cast<int>(limit.top)));
  }
  for (int i = 0; i < limit.kept; ++i) TakeLargest(group_keys, gate.groups);
  __syncwarp();
  for (int e = Lane(); e < gate.experts; e += kWarp) {
    if (group_keys[e / size] != kTaken) keys[e] = KeyOf(-INFINITY);
  }
}

// A warp's shared memory for a token's chosen experts. More may follow it.
struct Chosen {
  static constexpr int kArrays = 3;

  __device__ Chosen(float* memory, size_t top_k)
      : experts(reinterpret_cast<int32_t*>(memory), top_k),
        shares(memory + top_k, top_k),
        grad_shares(memory + 2 * top_k, top_k) {}

  // For a whole warp, once the experts are stored. Only the first lane's result
  // counts: whether the shares' divisor depends on them.
  __device__ bool ComputeShares(const Gating& gating,
                                const TokenMath& math) const {
    __syncwarp();
    for (size_t k = Lane(); k < experts.size(); k += kWarp) {
      shares[k] = math.logits()[experts[k]];
    }
    __syncwarp();
    bool divided = false;
    if (Lane() == 0) {
      gate_formulas::ScoreChosen(gating, math, experts, shares, shares);
      divided = gate_formulas::Normalize(gating, shares);
    }
    __syncwarp();
    return divided;
  }

  std::span<int32_t> experts;
  std::span<float> shares;
  std::span<float> grad_shares;
};

// For a whole warp.
__device__ void Choose(const GateView& gate, const TokenMath& math,
                       bool by_logits, uint32_t* keys,
                       std::span<int32_t> experts) {
  for (int e = Lane(); e < gate.experts; e += kWarp) {
    float merit =
        by_logits ? math.logits()[e] : math.ScoreOf(gate.gating.score, e);
    if (gate.selection_bias != nullptr) merit += gate.selection_bias[e];
    keys[e] = KeyOf(merit);
  }
  if (gate.groups > 0) MaskGroups(gate, keys, keys + gate.experts);
  for (int32_t& expert : experts) {
    const int taken = TakeLargest(keys, gate.experts);
    if (Lane() == 0) expert = taken;
  }
}

}  // namespace

void GpuKernels::Route(Context& context, const TopKRule& rule,
                       std::span<int32_t> experts,
                       std::span<float> weights) const {
  if (rule.logits.cols > kMostExperts)
    return DeviceKernels::Route(context, rule, experts, weights);
  const GateView gate(rule);
  const bool by_logits = gate_formulas::ChoosesByLogits(
      gate.gating, gate.selection_bias != nullptr);
  const bool whole = gate_formulas::NeedsWholeSoftmax(gate.gating) ||
                     (gate.gating.score == Score::kSoftmax && !by_logits);
  const bool replays = rule.replays;
  const int chosen_words = Chosen::kArrays * gate.top_k;
  const int words = chosen_words + gate.experts + gate.groups;
  const auto route = [=] __device__(int64_t token) {
    float* memory = WarpMemory(words);
    const Chosen chosen(memory, gate.top_k);
    const TokenMath math(gate, token, whole);
    if (replays) {
      for (int k = Lane(); k < gate.top_k; k += kWarp)
        chosen.experts[k] = experts[token * gate.top_k + k];
    } else {
      Choose(gate, math, by_logits,
             reinterpret_cast<uint32_t*>(memory + chosen_words),
             chosen.experts);
    }
    chosen.ComputeShares(gate.gating, math);
    for (int k = Lane(); k < gate.top_k; k += kWarp) {
      const float weight = chosen.shares[k] * gate.ScaleOf(chosen.experts[k]);
      experts[token * gate.top_k + k] = chosen.experts[k];
      weights[token * gate.top_k + k] =
          gate.rounds ? LowHalf(PackPair(weight, 0)) : weight;
    }
  };
  ForEachRow(context, rule.logits.rows, route, words);
}

void GpuKernels::RouteBackward(Context& context, const TopKRule& rule,
                               std::span<const int32_t> experts,
                               std::span<const float> grad_weights,
                               Tensor grad_logits, Tensor grad_scales) const {
  if (rule.logits.cols > kMostExperts) {
    return DeviceKernels::RouteBackward(context, rule, experts, grad_weights,
                                        grad_logits, grad_scales);
  }
  const GateView gate(rule);
  const bool whole = gate_formulas::NeedsWholeSoftmax(gate.gating);
  const Rows by_logit(grad_logits);
  const Rows by_scale(grad_scales);
  const int words = Chosen::kArrays * gate.top_k;
  const auto backward = [=] __device__(int64_t token) {
    const Chosen chosen(WarpMemory(words), gate.top_k);
    const TokenMath math(gate, token, whole);
    const int64_t first = token * gate.top_k;
    for (int k = Lane(); k < gate.top_k; k += kWarp) {
      chosen.experts[k] = experts[first + k];
      chosen.grad_shares[k] =
          grad_weights[first + k] * gate.ScaleOf(experts[first + k]);
    }
    const bool divided = chosen.ComputeShares(gate.gating, math);
    for (int k = Lane(); by_scale.present() && k < gate.top_k; k += kWarp) {
      by_scale.StoreOne(
          token, chosen.experts[k],
          grad_weights[first + k] * gate.gating.scale * chosen.shares[k]);
    }
    auto* grad = reinterpret_cast<float*>(by_logit.At(token, 0));
    float factor = 0;
    if (Lane() == 0) {
      factor = gate_formulas::SharesBackward(gate.gating, math.logits(),
                                             chosen.experts, chosen.shares,
                                             divided, chosen.grad_shares, grad);
    }
    if (!whole) return;
    factor = __shfl_sync(kAllLanes, factor, 0);
    __syncwarp();
    for (int e = Lane(); e < gate.experts; e += kWarp) {
      grad[e] += factor * math.ScoreOf(Score::kSoftmax, e);
    }
  };
  ForEachRow(context, rule.logits.rows, backward, words);
}

}  // namespace moe::cuda
