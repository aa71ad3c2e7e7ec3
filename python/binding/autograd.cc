// Passes for automatic differentiation: the caller keeps each pass's Tape and
// the load statistics, and gets the gradients as arrays of its own.

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "moe/base/status.h"
#include "moe/simd/rows.h"
#include "nanobind/stl/pair.h"
#include "nanobind/stl/string.h"
#include "nanobind/stl/vector.h"
#include "python/binding/losses.h"

namespace moe::python {
namespace {

constexpr int64_t kSkipped = -1;

// What a backward pass needs of its forward pass.
struct Tape {
  Cache cache{Cache::Keep::kActivations};
  // After RunExperts: the assignment of each slot of [T, K], or kSkipped.
  std::vector<int64_t> assignments;
  // After Forward: of the auxiliary losses, if there are any.
  std::vector<float> grad_logits;
};

// A parameter's name, and whether its gradient is wanted in bf16.
using Wanted = std::vector<std::pair<std::string, bool>>;

// Returns the auxiliary loss.
double Forward(Layer& self, const Input& x, const Output& y,
               const Flat<uint8_t>& mask, const Flat<int32_t>& token_ids,
               int64_t seed, const std::vector<double>& loss_weights,
               Tape* tape, LoadStatistics* statistics, int threads) {
  Cache routing_only(Cache::Keep::kRouting);
  Cache& cache = tape != nullptr ? tape->cache : routing_only;
  const AuxiliaryWeights weights = LossWeights(loss_weights);
  const bool cached = tape != nullptr || statistics != nullptr || weights.any();
  double loss = 0;
  Load load;
  {
    const Call call(self, Call::kRead, threads);
    const Batch batch = WithSeed(call.BatchOf(x, mask, token_ids), seed);
    Check(call.layer().Forward(call.context(), batch, WriteRows("y", y),
                               cached ? &cache : nullptr));
    if (statistics != nullptr)
      load = Take(Load::OfAllRanks(call.layer(), cache));
    if (weights.any()) {
      loss = AuxiliaryLoss(call, cache, weights,
                           tape != nullptr ? &tape->grad_logits : nullptr);
    }
  }
  if (statistics != nullptr) statistics->Add(load);
  return loss;
}

// [T, K] ids and weights as a Routing, by the rules of transformers: an id of E
// or more is skipped, and an expert that a token names twice gets both weights.
Routing FromSlots(const Flat<int64_t>& ids, ConstTensor weights,
                  int64_t experts, std::span<int64_t> assignments,
                  Arena& scratch) {
  const auto offsets = scratch.Allocate<int64_t>(weights.rows + 1);
  const auto chosen = scratch.Allocate<int32_t>(std::ssize(assignments));
  const auto shares = scratch.Allocate<float>(std::ssize(assignments));
  const auto row = scratch.Allocate<float>(weights.cols);
  int64_t count = offsets[0] = 0;
  for (int64_t token = 0; token < weights.rows; offsets[++token] = count) {
    ConvertRow(weights.type, weights.At(token), DType::kF32, row.data(),
               weights.cols);
    for (int64_t k = 0; k < weights.cols; ++k) {
      const int64_t id = ids.data()[token * weights.cols + k];
      if (id < 0) Check(Invalid("token ", token, " goes to expert ", id));
      int64_t& assignment = assignments[token * weights.cols + k] = kSkipped;
      if (id >= experts) continue;
      assignment = std::find(&chosen[offsets[token]], &chosen[count], id) -
                   chosen.data();
      if (assignment == count) {
        chosen[count] = static_cast<int32_t>(id);
        shares[count++] = 0;
      }
      shares[assignment] += row[k];
    }
  }
  return {offsets, chosen.first(count), shares.first(count)};
}

void RunExperts(Layer& self, const Input& x, const Output& y,
                const Flat<int64_t>& ids, const Input& weights, Tape* tape,
                LoadStatistics* statistics, int threads) {
  if (ids.ndim() != 2 || weights.ndim() != 2 ||
      ids.shape(0) != weights.shape(0) || ids.shape(1) != weights.shape(1)) {
    Check(Invalid("the experts' ids and weights must both be [T, K]"));
  }
  Load load;
  {
    const Call call(self, Call::kRead, threads);
    const int64_t experts = call.layer().routed_experts();
    const auto assignments = call.scratch().Allocate<int64_t>(ids.size());
    const Routing routing =
        FromSlots(ids, ReadRows("the weights", weights, call.scratch()),
                  experts, assignments, call.scratch());
    Check(call.layer().RunExperts(
        call.context(), ReadRows("the input", x, call.scratch()), routing,
        WriteRows("y", y), tape != nullptr ? &tape->cache : nullptr));
    if (tape != nullptr)
      tape->assignments.assign(assignments.begin(), assignments.end());
    load.counts = routing.Load(experts);
    load.tokens = routing.tokens();
  }
  if (statistics != nullptr) statistics->Add(load);
}

void Narrow(Context& context, std::span<const float> values, BFloat16* narrow) {
  context.ForRanges(std::ssize(values), 1,
                    [&](int64_t begin, int64_t end, int) {
                      ConvertRow(DType::kF32, &values[begin], DType::kBF16,
                                 narrow + begin, end - begin);
                    });
}

// Runs `backward(call, gradients)`, and returns the gradients in the order of
// `wanted`.
template <typename Body>
nb::list WithGradients(Layer& self, const Wanted& wanted, int threads,
                       const Body& backward) {
  std::vector<const Parameter*> parameters;
  std::vector<Buffer> results;
  for (const auto& [name, bf16] : wanted) {
    parameters.push_back(Take(self.layer().parameters().Find(name)));
    results.push_back(NewResult(parameters.back()->spec().size() *
                                SizeOf(bf16 ? DType::kBF16 : DType::kF32)));
  }
  {
    const Call call(self, Call::kRead, threads);
    Gradients gradients;
    for (size_t i = 0; i < wanted.size(); ++i) {
      const int64_t size = parameters[i]->spec().size();
      gradients.Track(*parameters[i],
                      wanted[i].second
                          ? call.scratch().Allocate<float>(size).data()
                          : results[i].As<float>());
    }
    backward(call, gradients);
    for (size_t i = 0; i < wanted.size(); ++i) {
      const std::span<float> values = gradients.Of(*parameters[i]);
      if (wanted[i].second)
        Narrow(call.context(), values, results[i].As<BFloat16>());
    }
  }
  nb::list arrays;
  for (size_t i = 0; i < wanted.size(); ++i) {
    arrays.append(NewCapsule(std::move(results[i]),
                             wanted[i].second ? DType::kBF16 : DType::kF32,
                             parameters[i]->spec().shape));
  }
  return arrays;
}

nb::list Backward(Layer& self, const Tape& tape, const Input& grad_y,
                  const Output& grad_x, float grad_loss, const Wanted& wanted,
                  int threads) {
  return WithGradients(
      self, wanted, threads, [&](const Call& call, Gradients& gradients) {
        Check(call.layer().Backward(
            call.context(), tape.cache,
            ReadRows("grad_y", grad_y, call.scratch()),
            WriteRows("grad_x", grad_x), gradients,
            ScaledGradient(call, tape.grad_logits, grad_loss)));
      });
}

nb::list BackwardExperts(
    Layer& self, const Tape& tape, const Input& grad_y, const Output& grad_x,
    const nb::ndarray<float, nb::c_contig, nb::device::cpu>& grad_slots,
    const Wanted& wanted, int threads) {
  if (grad_slots.size() != tape.assignments.size())
    Check(Invalid("the weights' gradient must be [T, K]"));
  return WithGradients(
      self, wanted, threads, [&](const Call& call, Gradients& gradients) {
        const auto grad_weights =
            call.scratch().Allocate<float>(tape.cache.routing().assignments());
        Check(call.layer().BackwardExperts(
            call.context(), tape.cache,
            ReadRows("grad_y", grad_y, call.scratch()),
            WriteRows("grad_x", grad_x), grad_weights, gradients));
        std::ranges::transform(
            tape.assignments, grad_slots.data(),
            [&](int64_t i) { return i == kSkipped ? 0.0F : grad_weights[i]; });
      });
}

// Returns the window's load ratio.
double UpdateRouter(Layer& self, LoadStatistics& statistics) {
  // Only the interpreter lock guards `statistics`.
  LoadStatistics taken = statistics;
  statistics.ResetWindow();
  return Take(taken.UpdateRouter(Call(self, Call::kWrite).layer()));
}

}  // namespace

void BindAutograd(nb::module_& module, nb::class_<Layer>& layer) {
  const auto given = nb::arg();
  const auto optional = nb::arg().none();
  const auto result = nb::arg().noconvert();
  nb::class_<Tape>(module, "Tape").def(nb::init<>());
  layer
      .def("taped_forward", Forward, given, result, optional, optional, given,
           given, optional, optional, given)
      .def("taped_experts", RunExperts, given, result, given, given, optional,
           optional, given)
      .def("taped_backward", Backward, given, given,
           nb::arg().noconvert().none(), given, given, given)
      .def("taped_experts_backward", BackwardExperts, given, given,
           nb::arg().noconvert().none(), result, given, given)
      .def("update_router", UpdateRouter);
}

}  // namespace moe::python
