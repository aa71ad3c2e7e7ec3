#include "tests/kit/trial.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <new>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "moe/base/random.h"
#include "moe/base/status.h"
#include "moe/config/json.h"
#include "moe/layer/cache.h"
#include "moe/parameters/gradients.h"
#include "moe/simd/rows.h"

namespace moe::kit {
namespace {

template <typename T>
std::vector<T> PickRows(const std::vector<T>& values, int64_t width,
                        std::span<const int64_t> picked) {
  std::vector<T> rows;
  for (const int64_t row : picked) {
    const auto first = values.begin() + row * width;
    rows.insert(rows.end(), first, first + width);
  }
  return rows;
}

OwnedRouting PickRows(const Routing& routing, std::span<const int64_t> picked) {
  OwnedRouting rows;
  for (const int64_t token : picked) {
    std::ranges::copy(routing.ExpertsOf(token), back_inserter(rows.experts));
    std::ranges::copy(routing.WeightsOf(token), back_inserter(rows.weights));
    rows.offsets.push_back(std::ssize(rows.experts));
  }
  return rows;
}

// Values that end where an unreadable page begins, so that a kernel which runs
// past their end crashes.
class FencedValues {
 public:
  FencedValues(DType type, const std::vector<float>& values)
      : type_(type),
        count_(std::ssize(values)),
        usable_(RoundUp(count_ * SizeOf(type), getpagesize())),
        memory_(mmap(nullptr, usable_ + 1, PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (memory_ == MAP_FAILED) throw std::bad_alloc();
    mprotect(memory_, usable_, PROT_READ | PROT_WRITE);
    ConvertRow(DType::kF32, values.data(), type, data(), count_);
  }
  FencedValues(DType type, size_t count)
      : FencedValues(type, std::vector<float>(count, NAN)) {}
  FencedValues(const FencedValues&) = delete;
  FencedValues& operator=(const FencedValues&) = delete;
  ~FencedValues() { munmap(memory_, usable_ + 1); }

  void* data() const {
    return static_cast<char*>(memory_) + usable_ - count_ * SizeOf(type_);
  }
  Tensor Rows(int64_t width) const {
    return {data(), type_, count_ / width, width, width};
  }
  std::vector<float> ToFloats() const {
    std::vector<float> values(count_);
    ConvertRow(type_, data(), DType::kF32, values.data(), count_);
    return values;
  }

 private:
  DType type_;
  int64_t count_;
  int64_t usable_;
  void* memory_;
};

absl::Status CompareExperts(const Routing& got, const Routing& expected) {
  if (got.tokens() != expected.tokens()) {
    return Invalid("the routing has ", got.tokens(), " tokens, not ",
                   expected.tokens());
  }
  for (int64_t token = 0; token < got.tokens(); ++token) {
    if (!std::ranges::equal(got.ExpertsOf(token), expected.ExpertsOf(token))) {
      return Invalid("token ", token, " goes to experts [",
                     absl::StrJoin(got.ExpertsOf(token), ", "), "], not [",
                     absl::StrJoin(expected.ExpertsOf(token), ", "), "]");
    }
  }
  return absl::OkStatus();
}

}  // namespace

Sample Sample::Random(int64_t tokens, int64_t width, uint64_t seed) {
  const RandomKey key(seed);
  Sample sample{.width = width,
                .x = NormalValues(tokens * width, key.Bits(0)),
                .grad_y = NormalValues(tokens * width, key.Bits(1))};
  for (int64_t token = 0; token < tokens; ++token) {
    sample.token_ids.push_back(key.Split(2).Bits(token) % kVocabulary);
  }
  return sample;
}

Sample Sample::For(const MoELayer& layer, Mode mode, int64_t tokens,
                   uint64_t seed) {
  Sample sample = Random(tokens, layer.config().d_model, seed);
  sample.mode = mode;
  sample.random_counter = 7;
  for (int64_t expert = 0; expert < layer.routing_choices(); ++expert)
    sample.resident.push_back(expert % 3 == 1 ? 0 : 1);
  return sample;
}

Sample Sample::Pick(std::span<const int64_t> picked) const {
  Sample part = *this;
  part.x = PickRows(x, width, picked);
  part.grad_y = PickRows(grad_y, width, picked);
  part.token_ids = PickRows(token_ids, 1, picked);
  part.mask.clear();
  part.replay.reset();
  part.sequence_offsets.clear();
  return part;
}

void Sample::RoundToBFloat16() {
  type = DType::kBF16;
  x = FencedValues(type, x).ToFloats();
  grad_y = FencedValues(type, grad_y).ToFloats();
}

Batch Sample::View() const {
  return {.x = {x.data(), tokens(), width},
          .mask = mask,
          .token_ids = token_ids,
          .sequence_offsets = sequence_offsets,
          .mode = mode,
          .random_counter = random_counter,
          .top_k = top_k,
          .router_state = router_state,
          .resident = resident};
}

Outcome Outcome::Pick(std::span<const int64_t> picked) const {
  return {.width = width,
          .y = PickRows(y, width, picked),
          .routing = PickRows(routing, picked),
          .choices = PickRows(choices, picked),
          .grad_x = PickRows(grad_x, width, picked),
          .gradients = gradients,
          .router_loss = router_loss,
          .observed = observed,
          .router_state = router_state};
}

absl::StatusOr<MoELayer> RandomLayer(const LayerConfig& config) {
  MOE_ASSIGN_OR_RETURN(MoELayer layer, MoELayer::Create(config));
  for (int64_t i = 0; i < layer.parameters().size(); ++i) {
    const ParameterSpec& spec = layer.parameters()[i].spec();
    const bool any_value_is_valid =
        spec.trainable || spec.name == "router.selection_bias";
    if (spec.initial_deviation != 0 || !any_value_is_valid) continue;
    std::vector<float> values = NormalValues(spec.size(), config.seed + i);
    for (float& value : values) value = spec.initial_mean + 0.2F * value;
    MOE_RETURN_IF_ERROR(SetParameter(layer, spec.name, values));
  }
  return layer;
}

absl::StatusOr<LayerConfig> ConfigWith(std::string_view base,
                                       std::string_view changes) {
  MOE_ASSIGN_OR_RETURN(Json::Value json, ParseJson(base));
  MOE_ASSIGN_OR_RETURN(const Json::Value changed, ParseJson(changes));
  for (const std::string& name : changed.getMemberNames()) {
    const Json::Value& section = changed[name];
    if (!section.isObject()) {
      json[name] = section;
      continue;
    }
    for (const std::string& key : section.getMemberNames()) {
      json[name][key] = section[key];
    }
  }
  return LayerConfig::FromJson(json);
}

absl::Status SetParameter(MoELayer& layer, std::string_view name,
                          const std::vector<float>& values) {
  MOE_ASSIGN_OR_RETURN(Parameter* const parameter,
                       layer.parameters().Find(name));
  Context context(1);
  return parameter->Assign(context, values);
}

std::vector<float> NormalValues(int64_t count, uint64_t seed) {
  const RandomKey key(seed);
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = key.Normal(i);
  return values;
}

Context PoisonedContext(int threads) {
  constexpr int64_t kBytes = 1 << 20;
  Context context(threads);
  // The first round makes the arena grow to a block that it then keeps.
  for (int round = 0; round < 2; ++round) {
    const Arena::Scope scope(context.scratch());
    std::ranges::fill(context.scratch().Allocate<uint8_t>(kBytes), 0xFF);
  }
  return context;
}

absl::StatusOr<Outcome> RunBothPasses(const MoELayer& layer,
                                      const Sample& sample, int threads) {
  Context context = PoisonedContext(threads);
  const FencedValues x(sample.type, sample.x);
  const FencedValues y(sample.type, sample.x.size());
  Batch batch = sample.View();
  batch.x = x.Rows(sample.width);
  const Routing replay = sample.replay ? Routing(*sample.replay) : Routing();
  if (sample.replay) batch.replay = &replay;
  std::vector<float> state(
      SequencesIn(batch.sequence_offsets) * layer.router().traits().state_size,
      NAN);
  batch.next_router_state = state;
  Cache cache;
  MOE_RETURN_IF_ERROR(
      layer.Forward(context, batch, y.Rows(sample.width), &cache));

  Outcome outcome{
      .width = sample.width,
      .y = y.ToFloats(),
      .routing = OwnedRouting(cache.routing()),
      .choices = OwnedRouting(cache.choices()),
      .observed = {cache.observed().begin(), cache.observed().end()},
      .router_state = state};
  MOE_ASSIGN_OR_RETURN(outcome.router_loss, layer.RouterLoss(context, cache));
  Gradients gradients;
  std::map<const Parameter*, FencedValues> memories;
  for (int64_t i = 0; i < layer.parameters().size(); ++i) {
    const Parameter& parameter = layer.parameters()[i];
    if (!parameter.spec().trainable) continue;
    const FencedValues& memory =
        memories.try_emplace(&parameter, DType::kF32, parameter.spec().size())
            .first->second;
    gradients.Track(parameter, static_cast<float*>(memory.data()));
  }
  const FencedValues grad_y(sample.type, sample.grad_y);
  const FencedValues grad_x(sample.type, sample.x.size());
  MOE_RETURN_IF_ERROR(layer.Backward(context, cache, grad_y.Rows(sample.width),
                                     grad_x.Rows(sample.width), gradients));
  for (const auto& [parameter, memory] : memories) {
    const std::span<const float> values = gradients.Of(*parameter);
    outcome.gradients[parameter->spec().name].assign(values.begin(),
                                                     values.end());
  }
  outcome.grad_x = grad_x.ToFloats();
  return outcome;
}

absl::Status Compare(std::string_view name, std::span<const float> got,
                     std::span<const float> expected, double tolerance) {
  if (got.size() != expected.size()) {
    return Invalid(name, " has ", got.size(), " values, not ", expected.size());
  }
  float largest = 0;
  for (const float value : expected) {
    largest = std::max(largest, std::abs(value));
  }
  for (size_t i = 0; i < got.size(); ++i) {
    if (std::abs(got[i] - expected[i]) <= tolerance * largest) continue;
    return Invalid(absl::StrFormat(
        "element %d of %s is %.9g, not %.9g (the largest is %g)", i, name,
        got[i], expected[i], largest));
  }
  return absl::OkStatus();
}

absl::Status Compare(const Outcome& got, const Outcome& expected,
                     double tolerance, Upto upto) {
  MOE_RETURN_IF_ERROR(CompareExperts(got.routing, expected.routing));
  MOE_RETURN_IF_ERROR(Compare("the gate weights", got.routing.weights,
                              expected.routing.weights, tolerance));
  MOE_RETURN_IF_ERROR(Compare("the output", got.y, expected.y, tolerance));
  if (upto == Upto::kOutput) return absl::OkStatus();
  MOE_RETURN_IF_ERROR(
      Compare("the input's gradient", got.grad_x, expected.grad_x, tolerance));
  if (upto == Upto::kInputGradient) return absl::OkStatus();
  for (const auto& [name, gradient] : expected.gradients) {
    // A single sum may cancel to far less than its terms, and their errors.
    const double widening = gradient.size() == 1 ? 100 : 1;
    MOE_RETURN_IF_ERROR(Compare("the gradient of " + name,
                                got.gradients.at(name), gradient,
                                widening * tolerance));
  }
  const auto floats = [](const std::vector<int64_t>& sums) {
    return std::vector<float>(sums.begin(), sums.end());
  };
  return Compare("the router's observations", floats(got.observed),
                 floats(expected.observed), tolerance);
}

absl::Status SlopeCheck::Run(std::string_view name,
                             std::span<const float> gradient,
                             Loss loss_at) const {
  // Along a normal direction, the slope's error is about the norm of the
  // gradient's error. Two directions rarely both hide it.
  constexpr int kDirections = 2;
  const double norm = std::sqrt(std::inner_product(
      gradient.begin(), gradient.end(), gradient.begin(), 0.0));
  for (int i = 0; i < kDirections; ++i) {
    const std::vector<float> direction =
        NormalValues(std::ssize(gradient), RandomKey().Split(name).Bits(i));
    const double claimed = std::inner_product(gradient.begin(), gradient.end(),
                                              direction.begin(), 0.0);
    const double ahead = loss_at(direction, step);
    const double measured = (ahead - loss_at(direction, -step)) / (2 * step);
    if (std::abs(claimed - measured) <= tolerance * norm + slack) continue;
    return Invalid("the gradient of ", name, " (of norm ", norm,
                   ") gives a slope of ", claimed,
                   ", but finite differences give ", measured);
  }
  return absl::OkStatus();
}

}  // namespace moe::kit
