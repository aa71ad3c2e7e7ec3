#include "moe/training/auxiliary_losses.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>
#include <span>
#include <utility>

#include "moe/base/status.h"
#include "moe/routing/gate_math.h"
#include "moe/simd/rows.h"
#include "moe/simd/scores.h"
#include "moe/simd/top_k.h"

namespace moe {
namespace {

// Both balance losses are linear in p: token t adds <coefficients, p_t>, where
// an expert's coefficient is proportional to its count in the batch or the
// sequence.
struct Coefficients {
  Tensor batch;                          // [1, E]
  Tensor sequences;                      // [sequences, E]
  std::span<int64_t> sequence_of_token;  // [T]
};

// What the losses count in the whole batch, on all its ranks.
struct BatchCounts {
  std::span<const int32_t> chosen;  // Of this rank's tokens, for the balances.
  std::span<const int64_t> counts;  // [E]
  int64_t tokens;
  int64_t sequences;  // That have tokens.
};

bool Balances(const AuxiliaryWeights& weights) {
  return weights.batch_balance != 0 || weights.sequence_balance != 0;
}

std::span<int32_t> PlainTopK(Context& context, const RouterLogits& batch) {
  const ConstTensor logits = batch.logits;
  const int64_t k = batch.top_k;
  const auto chosen = context.scratch().Allocate<int32_t>(logits.rows * k);
  context.ForRanges(logits.rows, logits.cols * k,
                    [&](int64_t begin, int64_t end, int) {
                      TopKOfRows({logits.At(begin), logits.type, end - begin,
                                  logits.cols, logits.stride},
                                 k, &chosen[begin * k]);
                    });
  return chosen;
}

void Count(std::span<const int32_t> chosen, std::span<int64_t> counts) {
  std::ranges::fill(counts, 0);
  for (const int32_t expert : chosen) ++counts[expert];
}

int64_t CountSequences(const RouterLogits& batch) {
  const std::span<const int64_t> offsets = batch.sequence_offsets;
  if (batch.logits.rows == 0) return 0;
  int64_t sequences = offsets.empty() ? 1 : 0;
  for (size_t s = 1; s < offsets.size(); ++s) {
    sequences += offsets[s] > offsets[s - 1] ? 1 : 0;
  }
  return sequences;
}

absl::StatusOr<BatchCounts> CountBatch(Context& context,
                                       const RouterLogits& batch,
                                       const AuxiliaryWeights& weights) {
  const int64_t experts = batch.logits.cols;
  const std::span<const int32_t> chosen =
      Balances(weights) ? PlainTopK(context, batch) : std::span<int32_t>();
  const auto counts = context.scratch().Allocate<int64_t>(experts + 2);
  Count(chosen, counts);
  counts[experts] = batch.logits.rows;
  counts[experts + 1] = CountSequences(batch);
  if (batch.ranks != nullptr)
    MOE_RETURN_IF_ERROR(batch.ranks->Sum("the counts for the losses", counts));
  return BatchCounts{chosen, counts.first(experts), counts[experts],
                     counts[experts + 1]};
}

// `counts` are of the `top_k` experts of each of `token_count` tokens.
void WriteCoefficients(std::span<const int64_t> counts, int64_t token_count,
                       int64_t top_k, double weight, float* coefficients) {
  const auto assignments = static_cast<double>(token_count * top_k);
  const auto tokens = static_cast<double>(token_count);
  const double unit =
      weight * static_cast<double>(counts.size()) / (assignments * tokens);
  for (size_t e = 0; e < counts.size(); ++e) {
    coefficients[e] = static_cast<float>(unit * static_cast<double>(counts[e]));
  }
}

Coefficients CoefficientsOf(Context& context, const RouterLogits& batch,
                            const BatchCounts& totals,
                            const AuxiliaryWeights& weights) {
  const int64_t experts = batch.logits.cols;
  const int64_t k = batch.top_k;
  const std::array<int64_t, 2> whole = {0, batch.logits.rows};
  const std::span<const int64_t> offsets =
      batch.sequence_offsets.empty() ? whole : batch.sequence_offsets;
  Arena& scratch = context.scratch();
  const Coefficients coefficients = {
      scratch.AllocateTensor(DType::kF32, 1, experts),
      scratch.AllocateTensor(DType::kF32, CountSequences(batch), experts),
      scratch.Allocate<int64_t>(batch.logits.rows)};

  const std::span<int64_t> counts = scratch.Allocate<int64_t>(experts);
  WriteCoefficients(totals.counts, totals.tokens, k, weights.batch_balance,
                    coefficients.batch.Row(0));
  int64_t row = 0;
  for (size_t s = 1; s < offsets.size(); ++s) {
    const int64_t first = offsets[s - 1];
    const int64_t length = offsets[s] - first;
    if (length == 0) continue;
    Count(totals.chosen.subspan(first * k, length * k), counts);
    WriteCoefficients(
        counts, length, k,
        weights.sequence_balance / static_cast<double>(totals.sequences),
        coefficients.sequences.Row(row));
    std::ranges::fill(coefficients.sequence_of_token.subspan(first, length),
                      row++);
  }
  return coefficients;
}

// Returns weight * (log sum exp logits)^2, and adds its gradient to `gradient`.
double ZTerm(double weight, std::span<const float> logits,
             std::span<float> softmax, std::span<float> gradient) {
  Softmax(logits, softmax);
  const auto top = std::ranges::max_element(logits) - logits.begin();
  const double log_sum = logits[top] - std::log(double{softmax[top]});
  AddScaled(static_cast<float>(2 * weight * log_sum), DType::kF32,
            softmax.data(), gradient);
  return weight * log_sum * log_sum;
}

// The balance losses of single tokens. Of() adds to the token's `gradient`.
class BalanceTerms {
 public:
  BalanceTerms(Context& context, const RouterLogits& batch,
               const BatchCounts& totals, const AuxiliaryWeights& weights)
      : gating_{.score = batch.score},
        coefficients_(CoefficientsOf(context, batch, totals, weights)),
        everyone_(context.scratch().Allocate<int32_t>(batch.logits.cols)),
        p_(context, batch.logits.cols),
        grad_p_(context, batch.logits.cols) {
    std::iota(everyone_.begin(), everyone_.end(), 0);
  }

  AuxiliaryLosses Of(int64_t token, std::span<const float> logits,
                     std::span<float> gradient, std::span<float> scratch,
                     int worker) const {
    const float* in_batch = coefficients_.batch.Row(0);
    const float* in_sequence =
        coefficients_.sequences.Row(coefficients_.sequence_of_token[token]);
    const std::span<float> p = p_[worker];
    const std::span<float> grad_p = grad_p_[worker];
    const bool divided = ComputeShares(gating_, logits, everyone_, p, scratch);
    std::copy_n(in_batch, grad_p.size(), grad_p.begin());
    AddScaled(1, DType::kF32, in_sequence, grad_p);
    SharesBackward(gating_, logits, everyone_, p, divided, grad_p, gradient,
                   scratch);
    return {Dot(DType::kF32, in_batch, p), Dot(DType::kF32, in_sequence, p)};
  }

 private:
  // Normalises with no epsilon, so sinking all its scores gains a router
  // nothing.
  Gating gating_;
  Coefficients coefficients_;
  std::span<int32_t> everyone_;
  PerWorker<float> p_;
  PerWorker<float> grad_p_;
};

AuxiliaryLosses Compute(Context& context, const RouterLogits& batch,
                        const BatchCounts& totals,
                        const AuxiliaryWeights& weights, Tensor grad_logits) {
  const int64_t tokens = batch.logits.rows;
  const int64_t experts = batch.logits.cols;
  std::optional<BalanceTerms> balance;
  if (Balances(weights)) balance.emplace(context, batch, totals, weights);
  const auto terms = context.scratch().Allocate<AuxiliaryLosses>(tokens);
  const PerWorker<float> scratch(context, experts);
  const PerWorker<float> unwanted(context, experts);
  const double z_weight = weights.z / static_cast<double>(totals.tokens);
  const auto compute = [&](int64_t t, int worker) {
    const std::span<const float> logits(batch.logits.Row(t), experts);
    const std::span<float> gradient(
        grad_logits.present() ? grad_logits.Row(t) : unwanted[worker].data(),
        experts);
    std::ranges::fill(gradient, 0.0F);
    terms[t] = balance
                   ? balance->Of(t, logits, gradient, scratch[worker], worker)
                   : AuxiliaryLosses();
    if (z_weight != 0) {
      terms[t].z = ZTerm(z_weight, logits, scratch[worker], gradient);
    }
  };
  context.ForRanges(tokens, 8 * experts,
                    [&](int64_t begin, int64_t end, int worker) {
                      for (int64_t t = begin; t < end; ++t) compute(t, worker);
                    });

  AuxiliaryLosses losses;
  for (const AuxiliaryLosses& term : terms) {
    losses.batch_balance += term.batch_balance;
    losses.sequence_balance += term.sequence_balance;
    losses.z += term.z;
  }
  return losses;
}

absl::Status CheckShapes(const RouterLogits& batch, Tensor grad_logits) {
  const ConstTensor logits = batch.logits;
  if (logits.type != DType::kF32) return Invalid("logits must be f32");
  if (batch.top_k < 1 || batch.top_k > logits.cols) {
    return Invalid("top_k is ", batch.top_k, ", but must be from 1 to ",
                   logits.cols);
  }
  MOE_RETURN_IF_ERROR(
      CheckSequenceOffsets(batch.sequence_offsets, logits.rows));
  if (grad_logits.present() &&
      (grad_logits.type != DType::kF32 || grad_logits.rows != logits.rows ||
       grad_logits.cols != logits.cols)) {
    return Invalid("grad_logits must be f32 of shape [", logits.rows, ", ",
                   logits.cols, "]");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status AuxiliaryWeights::Check() const {
  for (const auto& [name, weight] :
       {std::pair("batch balance", batch_balance),
        std::pair("sequence balance", sequence_balance), std::pair("z", z),
        std::pair("router", router)}) {
    if (!std::isfinite(weight) || weight < 0) {
      return Invalid("the weight of the ", name, " loss is ", weight,
                     ", but must be finite and at least 0");
    }
  }
  return absl::OkStatus();
}

RouterLogits RouterLogits::Of(const MoELayer& layer, const Cache& cache) {
  const Batch& batch = cache.real_batch();
  return {cache.logits(),
          batch.sequence_offsets,
          layer.router().gating().score,
          batch.top_k > 0 ? batch.top_k : layer.top_k(),
          RanksOf(layer.partition()),
          &layer,
          &cache};
}

absl::StatusOr<AuxiliaryLosses> ComputeAuxiliaryLosses(
    Context& context, const RouterLogits& batch,
    const AuxiliaryWeights& weights, Tensor grad_logits) {
  MOE_RETURN_IF_ERROR(weights.Check());
  if (batch.logits.rows > 0)
    MOE_RETURN_IF_ERROR(CheckShapes(batch, grad_logits));
  return CatchFailures([&]() -> absl::StatusOr<AuxiliaryLosses> {
    const Arena::Scope scope(context.scratch());
    MOE_ASSIGN_OR_RETURN(const BatchCounts totals,
                         CountBatch(context, batch, weights));
    AuxiliaryLosses losses;
    if (batch.logits.rows > 0)
      losses = Compute(context, batch, totals, weights, grad_logits);
    if (batch.layer != nullptr && weights.router != 0) {
      MOE_ASSIGN_OR_RETURN(const double own,
                           batch.layer->RouterLoss(context, *batch.cache));
      losses.router = weights.router * own;
    }
    return losses;
  });
}

}  // namespace moe
