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
#include "tests/kit/gradient_checks.h"
#include "tests/kit/trial.h"

namespace moe::kit {
namespace {

constexpr int64_t kTokens = 19;

Sample NewSample(const MoELayer& layer, Mode mode, int64_t tokens = kTokens,
                 uint64_t seed = 0) {
  return Sample::For(layer, mode, tokens, seed);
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

// A token then depends on those before it in its sequence.
bool KeepsState(const MoELayer& layer) {
  return layer.router().traits().state_size > 0;
}

// A step's update, after that pass.
absl::Status Update(MoELayer& layer, const Outcome& outcome) {
  const Routing routing = outcome.routing;
  return layer.UpdateRouter(routing.Load(layer.routing_choices()),
                            routing.tokens(), outcome.observed);
}

// The error names the first parameter or buffer that differs.
absl::Status SameValues(const MoELayer& got, const MoELayer& expected) {
  for (int64_t i = 0; i < got.parameters().size(); ++i) {
    const Parameter& parameter = got.parameters()[i];
    MOE_RETURN_IF_ERROR(Compare(parameter.spec().name, parameter.ToFloats(),
                                expected.parameters()[i].ToFloats()));
  }
  return absl::OkStatus();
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
  if (competes || KeepsState(layer)) return absl::OkStatus();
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
    const std::vector<int64_t> no_load(layer.routing_choices());
    MOE_RETURN_IF_ERROR(layer.UpdateRouter(no_load, 0, outcome.observed));
  }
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
  Sample sample = NewSample(layer, mode);
  Sample changed = NewSample(layer, mode, 3 * kTokens, 1);
  for (Sample* each : {&sample, &changed}) {
    // Each token is then a sequence of its own.
    each->sequence_offsets.resize(KeepsState(layer) ? each->tokens() + 1 : 0);
    std::iota(each->sequence_offsets.begin(), each->sequence_offsets.end(), 0);
  }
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

// Noise may go by position, so only inference can be compared.
absl::Status CarriesState(MoELayer& layer, Mode mode) {
  if (!KeepsState(layer) || mode == Mode::kTraining ||
      layer.router().traits().LooksAtOtherTokens(mode)) {
    return absl::OkStatus();
  }
  const Sample sample = NewSample(layer, mode, 3 * kTokens);
  MOE_ASSIGN_OR_RETURN(const Outcome whole, RunBothPasses(layer, sample));
  constexpr const char* kProblem =
      "decoding a token at a time differs from one pass; write all that later "
      "tokens need to next_state";
  std::vector<float> state;
  for (int64_t token = 0; token < sample.tokens(); ++token) {
    Sample step = sample.Pick({&token, 1});
    step.router_state = state;
    MOE_ASSIGN_OR_RETURN(const Outcome got, RunBothPasses(layer, step));
    MOE_RETURN_IF_ERROR(Within(
        kProblem, Compare(got, whole.Pick({&token, 1}), 1e-5, Upto::kOutput)));
    state = got.router_state;
  }
  return Within(kProblem,
                Compare("the last state", state, whole.router_state, 1e-5));
}

// Only one of two equal layers makes extra passes, which an update may reveal.
absl::Status PassesChangeNothing(MoELayer& layer, Mode mode) {
  constexpr const char* kProblem =
      "a const call changes the router; use Observer, or the caller's state";
  MOE_ASSIGN_OR_RETURN(MoELayer twin, RandomLayer(layer.config()));
  for (uint64_t seed = 1; seed <= 8; ++seed) {
    MOE_RETURN_IF_ERROR(
        RunBothPasses(layer, NewSample(layer, mode, kTokens, seed)).status());
  }
  MOE_RETURN_IF_ERROR(Within(kProblem, SameValues(layer, twin)));
  const Sample sample = NewSample(layer, mode, 100);
  for (int step = 0; step < 2; ++step) {
    MOE_ASSIGN_OR_RETURN(const Outcome outcome, RunBothPasses(twin, sample));
    MOE_RETURN_IF_ERROR(Within(kProblem, Gives(layer, sample, outcome)));
    MOE_RETURN_IF_ERROR(Update(layer, outcome));
    MOE_RETURN_IF_ERROR(Update(twin, outcome));
    MOE_RETURN_IF_ERROR(Within(kProblem, SameValues(layer, twin)));
  }
  return absl::OkStatus();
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
  MOE_ASSIGN_OR_RETURN(const Outcome seen,
                       RunBothPasses(layer, NewSample(layer, Mode::kTraining)));
  for (int step = 0; step < kSteps; ++step) {
    MOE_RETURN_IF_ERROR(layer.UpdateRouter(uneven, kTokens, seen.observed));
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
    {"TrueLossGradients", InBothModes<TrueLossGradients>},
    {"Repeatable", InBothModes<Repeatable>},
    {"Replays", InBothModes<Replays>},
    {"IgnoresPadding", InBothModes<IgnoresPadding>},
    {"ContainsNan", InBothModes<ContainsNan>},
    {"TakesEmptyBatches", InBothModes<TakesEmptyBatches>},
    {"TokensAreIndependent", InBothModes<TokensAreIndependent>},
    {"CarriesState", InBothModes<CarriesState>},
    {"PassesChangeNothing", InBothModes<PassesChangeNothing>},
    {"SurvivesReloading", InBothModes<SurvivesReloading>},
    {"BackendsAgree", InBothModes<BackendsAgree>},
};

}  // namespace

std::span<const ConformanceCheck> ConformanceChecks() { return kChecks; }

}  // namespace moe::kit
