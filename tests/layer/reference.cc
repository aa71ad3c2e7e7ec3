#include "tests/layer/reference.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <map>
#include <numbers>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "moe/base/status.h"
#include "moe/plugin/router.h"

namespace moe::kit {
namespace {

using Vector = std::vector<double>;
using Ids = std::vector<int32_t>;

double Sigmoid(double z) { return 1 / (1 + std::exp(-z)); }

double Sum(const Vector& values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

void AddTo(Vector& sum, double factor, const Vector& values) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += factor * values[i];
}

Ids ByFallingValue(const Vector& values) {
  Ids order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](int32_t i) { return values[i]; });
  return order;
}

// One kind of expert, with its options read.
struct Network {
  Network(std::string name, const std::string& type, const Json::Value& options)
      : name(std::move(name)),
        gated(type == "swiglu"),
        function(options.get("activation", gated ? "silu" : "relu").asString()),
        slope(options.get("silu_slope", 1).asDouble()),
        gate_limit(options.get("gate_limit", INFINITY).asDouble()),
        activated_limit(options.get("activated_limit", INFINITY).asDouble()),
        up_limit(options.get("up_limit", INFINITY).asDouble()),
        up_offset(options.get("up_offset", 0).asDouble()) {}

  double Activate(double z) const {
    if (function == "silu") return z * Sigmoid(slope * z);
    if (function == "relu") return std::max(z, 0.0);
    if (function == "relu2") return z > 0 ? z * z : 0;
    const double inner = z + 0.044715 * z * z * z;
    return z / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * inner));
  }

  Vector Hidden(const Vector& z) const {
    Vector hidden(gated ? z.size() / 2 : z.size());
    for (size_t i = 0; i < hidden.size(); ++i) {
      hidden[i] =
          std::min(Activate(std::min(z[i], gate_limit)), activated_limit);
      if (!gated) continue;
      hidden[i] *=
          std::clamp(z[hidden.size() + i], -up_limit, up_limit) + up_offset;
    }
    return hidden;
  }

  std::string name;
  bool gated;
  std::string function;
  double slope;
  double gate_limit;
  double activated_limit;
  double up_limit;
  double up_offset;
};

Network SharedNetwork(const LayerConfig& config) {
  const SharedExpertsConfig& shared = config.shared_experts;
  Json::Value options = shared.type ? Json::Value() : config.experts.options;
  for (const std::string& key : shared.options.getMemberNames()) {
    options[key] = shared.options[key];
  }
  return {"shared_experts", shared.type.value_or(config.experts.type), options};
}

class Model {
 public:
  Model(const MoELayer& layer, const Sample& sample, const Routing& routing)
      : config_(layer.config()),
        gating_(layer.router().gating()),
        own_weights_(dynamic_cast<const WeighingRouter*>(&layer.router())),
        cosines_(config_.router.type == "cosine"),
        routed_("experts", config_.experts.type, config_.experts.options),
        shared_(SharedNetwork(config_)),
        sample_(sample),
        routing_(routing) {
    for (int64_t i = 0; i < layer.parameters().size(); ++i) {
      const Parameter& parameter = layer.parameters()[i];
      const std::vector<float> values = parameter.ToFloats();
      values_[parameter.spec().name].assign(values.begin(), values.end());
      specs_[parameter.spec().name] = parameter.spec();
    }
    values_["input"].assign(sample.x.begin(), sample.x.end());
  }

  // What a top-K router ranks the experts by.
  Vector Merits(int64_t token) const {
    Vector merits = Logits(token);
    if (gating_.selection_bias || gating_.groups.limits()) {
      merits = Scores(merits);
    }
    if (gating_.selection_bias) {
      AddTo(merits, 1, values_.at("router.selection_bias"));
    }
    if (gating_.groups.limits()) ExcludeGroups(merits);
    return merits;
  }

  Vector Weights(int64_t token) const {
    if (own_weights_) {
      return {routing_.WeightsOf(token).begin(),
              routing_.WeightsOf(token).end()};
    }
    const Vector scores = Scores(Logits(token));
    double norm = 0;
    for (const int32_t expert : routing_.ExpertsOf(token)) {
      norm += std::pow(scores[expert], gating_.norm_order);
    }
    norm = std::max<double>(
        std::pow(norm, 1.0 / gating_.norm_order) + gating_.norm_epsilon,
        gating_.norm_floor);
    Vector weights;
    for (const int32_t expert : routing_.ExpertsOf(token)) {
      double weight = scores[expert] * gating_.scale;
      if (gating_.normalize) weight /= norm;
      if (Has("router.expert_scale")) {
        weight *= values_.at("router.expert_scale")[expert];
      }
      weights.push_back(weight);
    }
    return weights;
  }

  Vector Output(int64_t token) const {
    const Vector x = Input(token);
    Vector y = RoutedOutput(token, x);
    if (config_.shared_experts.count > 0) {
      const double gate = config_.shared_experts.gated
                              ? Sigmoid(Multiply("shared_gate.weight", 0, x)[0])
                              : 1;
      AddTo(y, gate, Run(shared_, 0, x));
    }
    return y;
  }

  // sum(output * grad_y), with step * direction added to the values of `name`.
  double Loss(const std::string& name, std::span<const float> direction,
              double step) {
    Vector& values = values_.at(name);
    const Vector before = values;
    AddTo(values, step, {direction.begin(), direction.end()});
    double loss = 0;
    for (int64_t token = 0; token < sample_.tokens(); ++token) {
      const Vector y = Output(token);
      loss += std::inner_product(y.begin(), y.end(),
                                 &sample_.grad_y[token * sample_.width], 0.0);
    }
    values = before;
    return loss;
  }

  // Whether the model has every path from `name` to the output.
  bool Differentiates(const std::string& name) const {
    return !own_weights_ || !(name == "input" || name.starts_with("router."));
  }

 private:
  bool Has(const std::string& name) const { return values_.contains(name); }

  Vector Input(int64_t token) const {
    const auto first = values_.at("input").begin() + token * sample_.width;
    return {first, first + sample_.width};
  }

  // With the bias, if the matrix has one.
  Vector Multiply(const std::string& name, int64_t group,
                  const Vector& x) const {
    const int64_t rows = specs_.at(name).rows();
    const double* matrix = &values_.at(name)[group * rows * x.size()];
    Vector z(rows);
    if (Has(name + "_bias")) {
      std::copy_n(&values_.at(name + "_bias")[group * rows], rows, z.begin());
    }
    for (int64_t row = 0; row < rows; ++row) {
      z[row] += std::transform_reduce(x.begin(), x.end(),
                                      matrix + row * x.size(), 0.0);
    }
    if (Has(name + "_lora_a")) {
      AddTo(z, 1,
            Multiply(name + "_lora_b", group,
                     Multiply(name + "_lora_a", group, x)));
    }
    return z;
  }

  Vector Run(const Network& network, int64_t expert, const Vector& x) const {
    const std::string first = network.gated ? ".gate_up" : ".up";
    return Multiply(network.name + ".down", expert,
                    network.Hidden(Multiply(network.name + first, expert, x)));
  }

  Vector RoutedOutput(int64_t token, const Vector& x) const {
    const ExpertsConfig& experts = config_.experts;
    const bool latent = experts.latent > 0;
    const Vector inner = latent ? Multiply("experts.latent_down", 0, x) : x;
    const Vector weights = Weights(token);
    Vector y(x.size());
    Vector sum(inner.size());
    for (size_t k = 0; k < weights.size(); ++k) {
      const int32_t expert = routing_.ExpertsOf(token)[k];
      if (expert >= experts.count) {
        AddTo(y, weights[k], x);
      } else if (experts.weigh_input) {
        Vector weighed(inner.size());
        AddTo(weighed, weights[k], inner);
        AddTo(sum, 1, Run(routed_, expert, weighed));
      } else {
        AddTo(sum, weights[k], Run(routed_, expert, inner));
      }
    }
    AddTo(y, 1, latent ? Multiply("experts.latent_up", 0, sum) : sum);
    if (experts.output_bias) AddTo(y, 1, values_.at("experts.output_bias"));
    return y;
  }

  Vector Logits(int64_t token) const {
    const Json::Value& options = config_.router.options;
    Vector x = Input(token);
    if (Has("router.input_scale")) {
      const double mean_square =
          std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / x.size();
      const double epsilon = options.get("input_norm_epsilon", 1e-6).asDouble();
      for (size_t i = 0; i < x.size(); ++i) {
        x[i] *= values_.at("router.input_scale")[i] /
                std::sqrt((mean_square + epsilon) * x.size());
      }
    }
    Vector logits = Multiply("router.weight", 0, x);
    if (Has("router.linear_bias")) {
      AddTo(logits, 1, values_.at("router.linear_bias"));
    }
    if (const double cap = options["logit_cap"].asDouble(); cap > 0) {
      for (double& logit : logits) logit = cap * std::tanh(logit / cap);
    }
    return cosines_ ? Cosines(logits) : logits;
  }

  Vector Cosines(const Vector& query) const {
    const auto length = [&](const double* a) {
      return std::sqrt(std::inner_product(a, a + query.size(), a, 1e-12));
    };
    Vector logits = Multiply("router.embeddings", 0, query);
    for (size_t e = 0; e < logits.size(); ++e) {
      logits[e] /= length(query.data()) *
                   length(&values_.at("router.embeddings")[e * query.size()]) *
                   std::exp(values_.at("router.log_temperature")[0]);
    }
    return logits;
  }

  Vector Scores(Vector values) const {
    for (double& z : values) {
      z = gating_.score == Score::kSoftmax   ? std::exp(z)
          : gating_.score == Score::kSigmoid ? Sigmoid(z)
                                             : std::sqrt(std::log1p(exp(z)));
    }
    const double divisor = gating_.score == Score::kSoftmax ? Sum(values) : 1;
    for (double& score : values) score /= divisor;
    return values;
  }

  void ExcludeGroups(Vector& merits) const {
    const GroupLimit& groups = gating_.groups;
    const int64_t size = std::ssize(merits) / groups.count;
    Vector sums;
    for (auto first = merits.begin(); first != merits.end(); first += size) {
      Vector members(first, first + size);
      std::ranges::sort(members, std::greater());
      members.resize(std::min(groups.top, size));
      sums.push_back(Sum(members));
    }
    const Ids order = ByFallingValue(sums);
    for (int64_t rank = groups.kept; rank < groups.count; ++rank) {
      std::fill_n(&merits[order[rank] * size], size, -INFINITY);
    }
  }

  const LayerConfig& config_;
  const Gating& gating_;
  bool own_weights_;
  bool cosines_;
  Network routed_;
  Network shared_;
  const Sample& sample_;
  const Routing& routing_;
  std::map<std::string, Vector> values_;
  std::map<std::string, ParameterSpec> specs_;
};

bool IsAffine(std::string_view format) {
  return format.starts_with("affine") || format.ends_with("_zero_point");
}

bool RoundsActivationsToBytes(const Format& format) {
  const std::string_view name = format.name();
  return format.quantized() && name != "fp8" && name != "int4_grouped" &&
         name != "int2" && name != "nvfp4" && !IsAffine(name);
}

// Relative to the largest value. The model has the stored weights, so only the
// rounding of activations counts.
double Tolerance(const LayerConfig& config, DType input_type) {
  double tolerance = input_type == DType::kBF16 ? 2e-2 : 2e-5;
  for (const Format format :
       {config.experts.weights,
        config.shared_experts.weights.value_or(config.experts.weights)}) {
    if (config.backend.type == "eigen") continue;
    if (RoundsActivationsToBytes(format)) {
      tolerance = std::max(tolerance, 5e-2);
    } else if (format.scalar().value_or(Scalar::kBF16) == Scalar::kBF16) {
      tolerance = std::max(tolerance, 2e-2);
    }
  }
  return tolerance;
}

// Experts that f32 cannot tell apart may come in either order.
absl::Status CheckChoice(const Vector& merits, std::span<const int32_t> chosen,
                         int64_t top_k) {
  const Ids best = ByFallingValue(merits);
  bool same = std::ssize(chosen) == top_k;
  for (int64_t k = 0; same && k < top_k; ++k) {
    same = std::abs(merits[chosen[k]] - merits[best[k]]) < 1e-5;
  }
  if (same) return absl::OkStatus();
  return Invalid("a token goes to experts [", absl::StrJoin(chosen, ", "),
                 "], not [",
                 absl::StrJoin(best.begin(), best.begin() + top_k, ", "), "]");
}

absl::Status CheckForward(const Model& model, const MoELayer& layer,
                          const Sample& sample, const Outcome& got) {
  const Routing routing = got.routing;
  std::vector<float> weights;
  std::vector<float> y;
  for (int64_t token = 0; token < sample.tokens(); ++token) {
    if (!dynamic_cast<const SelectingRouter*>(&layer.router())) {
      MOE_RETURN_IF_ERROR(CheckChoice(model.Merits(token),
                                      routing.ExpertsOf(token), layer.top_k()));
    }
    std::ranges::copy(model.Weights(token), std::back_inserter(weights));
    std::ranges::copy(model.Output(token), std::back_inserter(y));
  }
  // Only the last step of routing may round to the input's type.
  MOE_RETURN_IF_ERROR(Compare("the gate weights", routing.weights, weights,
                              sample.type == DType::kBF16 ? 0x1p-8 : 1e-5));
  return Compare("the output", got.y, y,
                 Tolerance(layer.config(), sample.type));
}

}  // namespace

absl::Status MatchesReference(const MoELayer& layer, const Sample& sample,
                              int threads) {
  MOE_ASSIGN_OR_RETURN(Outcome got, RunBothPasses(layer, sample, threads));
  const Routing routing = got.routing;
  Model model(layer, sample, routing);
  MOE_RETURN_IF_ERROR(CheckForward(model, layer, sample, got));

  const double tolerance = Tolerance(layer.config(), sample.type);
  // The slack is for gradients that cancel to zero, as a router's do if K = 1.
  const SlopeCheck check{
      .step = 1e-7, .tolerance = 3 * tolerance, .slack = tolerance};
  got.gradients["input"] = got.grad_x;
  for (const auto& [name, gradient] : got.gradients) {
    if (!model.Differentiates(name)) continue;
    MOE_RETURN_IF_ERROR(
        check.Run(name, gradient, [&](auto direction, double step) {
          return model.Loss(name, direction, step);
        }));
  }
  return absl::OkStatus();
}

std::vector<std::string> DistinctFormats() {
  std::vector<std::string> names = Format::Names();
  std::erase_if(names, [](const std::string& name) {
    return IsAffine(name) && name != "int4_zero_point" && name != "affine3_f16";
  });
  return names;
}

}  // namespace moe::kit
