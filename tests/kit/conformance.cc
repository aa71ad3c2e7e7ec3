#include "tests/kit/conformance.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "moe/base/status.h"
#include "moe/config/json.h"
#include "moe/layer/layer.h"
#include "moe/plugin/backend.h"
#include "moe/plugin/registry.h"
#include "moe/plugin/router.h"
#include "tests/kit/trial.h"

namespace moe::kit {
namespace {

constexpr int64_t kTokens = 19;

Sample NewSample(const MoELayer& layer, Mode mode, int64_t tokens = kTokens,
                 uint64_t seed = 0) {
  Sample sample = Sample::Random(tokens, layer.config().d_model, seed);
  sample.mode = mode;
  sample.random_counter = 7;
  return sample;
}

// Runs `sample` and compares the result with `expected`.
absl::Status Gives(const MoELayer& layer, const Sample& sample,
                   const Outcome& expected, double tolerance = 0,
                   int threads = 1) {
  MOE_ASSIGN_OR_RETURN(const Outcome got,
                       RunBothPasses(layer, sample, threads));
  return Compare(got, expected, tolerance);
}

bool AllFinite(std::span<const float> values) {
  return std::ranges::all_of(values, [](float v) { return std::isfinite(v); });
}

bool AllZero(std::span<const float> values) {
  return std::ranges::all_of(values, [](float v) { return v == 0; });
}

// Only one backend promises a token the same bits in any batch.
double BatchTolerance(const MoELayer& layer) {
  return layer.config().backend.type == "highway" ? 0 : 1e-5;
}

std::vector<int64_t> EveryOther(int64_t first) {
  std::vector<int64_t> tokens;
  for (int64_t token = first; token < kTokens; token += 2) {
    tokens.push_back(token);
  }
  return tokens;
}

// The layer itself refuses ids that are out of range or repeated.
absl::Status ValidIds(MoELayer& layer, Mode mode) {
  for (const int64_t tokens : {1, 2, 150}) {
    for (const float magnitude : {0.0F, 1.0F, 300.0F}) {
      Sample sample = NewSample(layer, mode, tokens);
      for (float& value : sample.x) value *= magnitude;
      MOE_ASSIGN_OR_RETURN(const Outcome outcome, RunBothPasses(layer, sample));
      if (!AllFinite(outcome.y) || !AllFinite(outcome.grad_x)) {
        return Invalid("finite input of magnitude ", magnitude,
                       " gives an output or a gradient that is not finite");
      }
      if (tokens > 2 && magnitude == 1 && outcome.routing.experts.empty()) {
        return Invalid("none of ", tokens, " tokens got an expert");
      }
    }
  }
  return absl::OkStatus();
}

// The selection is replayed, since a step could cross one of its boundaries.
absl::Status TrueGradients(MoELayer& layer, Mode mode) {
  if (mode == Mode::kTraining && layer.router().traits().alters_gradient) {
    return absl::OkStatus();
  }
  // The layer computes in f32, so the step is large and the tolerance wide. Few
  // tokens make it unlikely that the step crosses a kink, as of a ReLU.
  constexpr SlopeCheck kCheck{.step = 5e-5, .tolerance = 0.05, .slack = 0.05};
  Sample sample = NewSample(layer, mode, 5);
  MOE_ASSIGN_OR_RETURN(const Outcome outcome, RunBothPasses(layer, sample));
  sample.replay = outcome.choices;
  absl::Status failure;
  const auto loss = [&](const Sample& input) -> double {
    const absl::StatusOr<Outcome> result = RunBothPasses(layer, input);
    failure.Update(result.status());
    if (!result.ok()) return NAN;
    return std::inner_product(result->y.begin(), result->y.end(),
                              input.grad_y.begin(), 0.0);
  };
  const auto moved = [](std::vector<float> values,
                        std::span<const float> direction, double step) {
    for (size_t i = 0; i < values.size(); ++i) values[i] += step * direction[i];
    return values;
  };
  for (const auto& [name, gradient] : outcome.gradients) {
    const std::vector<float> values =
        (*layer.parameters().Find(name))->ToFloats();
    failure.Update(kCheck.Run(name, gradient, [&](auto direction, double step) {
      failure.Update(SetParameter(layer, name, moved(values, direction, step)));
      return loss(sample);
    }));
    failure.Update(SetParameter(layer, name, values));
  }
  failure.Update(
      kCheck.Run("the input", outcome.grad_x, [&](auto direction, double step) {
        Sample input = sample;
        input.x = moved(sample.x, direction, step);
        return loss(input);
      }));
  return failure;
}

absl::Status Repeatable(MoELayer& layer, Mode mode) {
  // Enough tokens for the work to be split among threads.
  const Sample sample = NewSample(layer, mode, 700);
  MOE_ASSIGN_OR_RETURN(const Outcome first, RunBothPasses(layer, sample));
  MOE_RETURN_IF_ERROR(
      Within("a second run differs", Gives(layer, sample, first)));
  return Within("a run on three threads differs",
                Gives(layer, sample, first, 0, 3));
}

absl::Status Replays(MoELayer& layer, Mode mode) {
  Sample sample = NewSample(layer, mode);
  MOE_ASSIGN_OR_RETURN(const Outcome first, RunBothPasses(layer, sample));
  sample.replay = first.choices;
  return Within("replaying the selection changes the result",
                Gives(layer, sample, first));
}

absl::Status IgnoresPadding(MoELayer& layer, Mode mode) {
  const std::vector<int64_t> real = EveryOther(1);
  const std::vector<int64_t> padding = EveryOther(0);
  Sample padded = NewSample(layer, mode);
  padded.mask.assign(kTokens, 1);
  for (const int64_t token : padding) {
    padded.mask[token] = 0;
    padded.token_ids[token] = -1;
    std::ranges::fill(padded.Row(token), NAN);
    padded.grad_y[token * padded.width] = NAN;
  }
  MOE_ASSIGN_OR_RETURN(const Outcome outcome, RunBothPasses(layer, padded));
  const Outcome unused = outcome.Pick(padding);
  if (!unused.routing.experts.empty() || !AllZero(unused.y) ||
      !AllZero(unused.grad_x)) {
    return Invalid("padding has experts, an output or a gradient");
  }
  return Within("padding changes the other tokens",
                Gives(layer, padded.Pick(real), outcome.Pick(real)));
}

absl::Status ContainsNan(MoELayer& layer, Mode mode) {
  Sample sample = NewSample(layer, mode);
  MOE_ASSIGN_OR_RETURN(const Outcome clean, RunBothPasses(layer, sample));
  std::ranges::fill(sample.Row(1), NAN);
  sample.Row(3).back() = NAN;
  sample.Row(5).front() = INFINITY;
  std::ranges::fill(sample.Row(7), -INFINITY);
  MOE_ASSIGN_OR_RETURN(const Outcome spoilt, RunBothPasses(layer, sample));
  const bool competes = layer.router().traits().LooksAtOtherTokens(mode);
  for (const int64_t token : {1, 3}) {
    const Outcome bad = spoilt.Pick({&token, 1});
    const bool dropped = competes && bad.routing.experts.empty();
    if (AllFinite(bad.y) && !dropped) {
      return Invalid("token ", token, " has NaN, but its output hides that");
    }
  }
  const Outcome others = spoilt.Pick(EveryOther(0));
  if (!AllFinite(others.y)) return Invalid("NaN spreads to other tokens");
  if (competes) return absl::OkStatus();
  return Within("a token with NaN changes the others",
                Compare(others, clean.Pick(EveryOther(0)),
                        BatchTolerance(layer), Upto::kInputGradient));
}

absl::Status TakesEmptyBatches(MoELayer& layer, Mode mode) {
  Sample all_padding = NewSample(layer, mode);
  all_padding.mask.assign(kTokens, 0);
  for (const Sample& sample : {NewSample(layer, mode, 0), all_padding}) {
    MOE_ASSIGN_OR_RETURN(const Outcome outcome, RunBothPasses(layer, sample));
    for (const auto& [name, gradient] : outcome.gradients) {
      if (!AllZero(gradient)) {
        return Invalid("with no tokens, the gradient of ", name, " is not 0");
      }
    }
    if (!AllZero(outcome.y)) return Invalid("padding has an output");
  }
  const std::vector<int64_t> no_load(layer.routing_choices());
  MOE_RETURN_IF_ERROR(layer.UpdateRouter(no_load, 0));
  for (int64_t i = 0; i < layer.parameters().size(); ++i) {
    if (!AllFinite(layer.parameters()[i].ToFloats())) {
      return Invalid("an update with no tokens spoils ",
                     layer.parameters()[i].spec().name);
    }
  }
  return absl::OkStatus();
}

absl::Status TokensAreIndependent(MoELayer& layer, Mode mode) {
  if (layer.router().traits().LooksAtOtherTokens(mode)) return absl::OkStatus();
  // Tokens keep their places, because noise may go by position.
  const Sample sample = NewSample(layer, mode);
  Sample changed = NewSample(layer, mode, 3 * kTokens, 1);
  const std::vector<int64_t> kept = EveryOther(0);
  for (const int64_t token : kept) {
    std::copy_n(&sample.x[token * sample.width], sample.width,
                changed.Row(token).begin());
    changed.token_ids[token] = sample.token_ids[token];
  }
  MOE_ASSIGN_OR_RETURN(const Outcome before, RunBothPasses(layer, sample));
  MOE_ASSIGN_OR_RETURN(const Outcome after, RunBothPasses(layer, changed));
  return Within(
      "a token depends on the others, but the router does not say so in "
      "traits_.looks_at_other_tokens",
      Compare(after.Pick(kept), before.Pick(kept), BatchTolerance(layer),
              Upto::kOutput));
}

// A layer with nothing but the config, parameters and buffers of `source`.
absl::StatusOr<MoELayer> Reload(const MoELayer& source,
                                const std::string& backend) {
  MOE_ASSIGN_OR_RETURN(
      LayerConfig config,
      LayerConfig::FromText(ToJsonText(source.config().ToJson())));
  config.backend.type = backend;
  return MoELayer::Create(
      config, [&](Context& context, Parameter& parameter) -> absl::Status {
        MOE_ASSIGN_OR_RETURN(const Parameter* saved,
                             source.parameters().Find(parameter.spec().name));
        return parameter.WriteEncoded(
            context, [&](RowRange range, uint32_t* words, int) {
              saved->ReadEncoded(range, words);
              return absl::OkStatus();
            });
      });
}

absl::Status SurvivesReloading(MoELayer& layer, Mode mode) {
  constexpr int kSteps = 20;
  std::vector<int64_t> uneven(layer.routing_choices(), 1);
  uneven.front() = kTokens;
  for (int step = 0; step < kSteps; ++step) {
    MOE_RETURN_IF_ERROR(layer.UpdateRouter(uneven, kTokens));
  }
  const Sample sample = NewSample(layer, mode, 100);
  MOE_ASSIGN_OR_RETURN(const Outcome before, RunBothPasses(layer, sample));
  MOE_ASSIGN_OR_RETURN(const MoELayer loaded,
                       Reload(layer, layer.config().backend.type));
  return Within(
      "saving and loading changes the layer; keep all state in buffers",
      Gives(loaded, sample, before));
}

absl::Status BackendsAgree(MoELayer& layer, Mode mode) {
  const Sample sample = NewSample(layer, mode);
  MOE_ASSIGN_OR_RETURN(const Outcome expected, RunBothPasses(layer, sample));
  for (const std::string& backend : Registry<Backend>::Global().Names()) {
    const absl::StatusOr<MoELayer> loaded = Reload(layer, backend);
    // Its device is missing, or the kind of expert works only on the host.
    if (absl::IsUnavailable(loaded.status()) ||
        absl::IsUnimplemented(loaded.status()))
      continue;
    MOE_RETURN_IF_ERROR(loaded.status());
    const MoELayer& other = *loaded;
    MOE_RETURN_IF_ERROR(Within(
        absl::StrCat(backend, " disagrees with ", layer.config().backend.type),
        Gives(other, sample, expected, 1e-4)));
  }
  return absl::OkStatus();
}

template <absl::Status (*Check)(MoELayer&, Mode)>
absl::Status InBothModes(const LayerConfig& config) {
  for (const Mode mode : {Mode::kInference, Mode::kTraining}) {
    MOE_ASSIGN_OR_RETURN(MoELayer layer, RandomLayer(config));
    MOE_RETURN_IF_ERROR(
        Within(mode == Mode::kTraining ? "in training" : "at inference",
               Check(layer, mode)));
  }
  return absl::OkStatus();
}

constexpr ConformanceCheck kChecks[] = {
    {"ValidIds", InBothModes<ValidIds>},
    {"TrueGradients", InBothModes<TrueGradients>},
    {"Repeatable", InBothModes<Repeatable>},
    {"Replays", InBothModes<Replays>},
    {"IgnoresPadding", InBothModes<IgnoresPadding>},
    {"ContainsNan", InBothModes<ContainsNan>},
    {"TakesEmptyBatches", InBothModes<TakesEmptyBatches>},
    {"TokensAreIndependent", InBothModes<TokensAreIndependent>},
    {"SurvivesReloading", InBothModes<SurvivesReloading>},
    {"BackendsAgree", InBothModes<BackendsAgree>},
};

}  // namespace

std::span<const ConformanceCheck> ConformanceChecks() { return kChecks; }

}  // namespace moe::kit
