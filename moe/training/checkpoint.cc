#include "moe/training/checkpoint.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <limits>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "moe/base/status.h"
#include "moe/config/json.h"

namespace moe {
namespace {

constexpr const char* kNotesKey = "training.notes";
constexpr std::array<const char*, AdamWState::kArrays> kArrayNames = {
    ".first_moment", ".second_moment", ".master"};

std::string TrainerPrefix(int64_t index) {
  return absl::StrCat("training.", index, ".");
}

std::string OptimizerPrefix(const std::string& name) {
  return absl::StrCat("model.", name, ".");
}

// A file that lacks it has the default.
constexpr char kRouterLossOption[] = "options.router_loss";

// They are stored as f64 tensors, since decimal text would round them.
auto NamedOptions(TrainerOptions& options) {
  return std::to_array<std::pair<const char*, double*>>({
      {"options.learning_rate", &options.adamw.learning_rate},
      {"options.beta1", &options.adamw.beta1},
      {"options.beta2", &options.adamw.beta2},
      {"options.epsilon", &options.adamw.epsilon},
      {"options.weight_decay", &options.adamw.weight_decay},
      {"options.max_gradient_norm", &options.max_gradient_norm},
      {"options.batch_balance", &options.auxiliary.batch_balance},
      {"options.sequence_balance", &options.auxiliary.sequence_balance},
      {"options.z", &options.auxiliary.z},
      {kRouterLossOption, &options.auxiliary.router},
  });
}

template <typename T>
void AddScalar(SafetensorsWriter& writer, std::string name, T value) {
  writer.Add(
      std::move(name), ElementTypeOf<T>(), {},
      [value](OutputFile& file) { return file.Write(&value, sizeof value); });
}

void AddCounts(SafetensorsWriter& writer, const std::string& name,
               const Load& load) {
  writer.Add(name + ".counts", {std::ssize(load.counts)}, load.counts);
  AddScalar(writer, name + ".tokens", load.tokens);
  if (!load.observed.empty())
    writer.Add(name + ".observed", {std::ssize(load.observed)}, load.observed);
}

// `values` have the shape of `spec`.
void AddArray(GatheringWriter& writer, std::string name,
              const ParameterSpec& spec, const Partition* partition,
              std::span<const float> values) {
  if (spec.held.empty())
    return writer.whole().Add(std::move(name), spec.shape, values);
  writer.AddDivided(*partition, std::move(name), ElementType::kF32, spec.shape,
                    [values](int64_t i, std::span<char> bytes) {
                      std::memcpy(bytes.data(),
                                  &values[i * bytes.size() / sizeof(float)],
                                  bytes.size());
                      return absl::OkStatus();
                    });
}

bool AllFinite(std::span<const float> values) {
  return std::ranges::all_of(values, [](float x) { return std::isfinite(x); });
}

absl::Status CheckFinite(const AdamWState& state) {
  const ParameterSpec& spec = state.parameter().spec();
  bool finite = AllFinite(state.values(AdamWState::kFirstMoment)) &&
                AllFinite(state.values(AdamWState::kSecondMoment));
  std::vector<float> weights(spec.rows() * spec.cols());
  for (int64_t group = 0; finite && group < spec.groups(); ++group) {
    state.parameter().ReadFloats({group, 0, spec.rows()}, weights.data());
    finite = AllFinite(weights);
  }
  if (finite) return absl::OkStatus();
  return absl::OutOfRangeError(
      absl::StrCat("not saved, since ", spec.name, " is not finite"));
}

// Reads the tensors under one prefix.
class Section {
 public:
  Section(const SafetensorsReader& reader, std::string prefix)
      : reader_(reader), prefix_(std::move(prefix)) {}

  bool Has(const std::string& name) const {
    return reader_.Find(prefix_ + name) != nullptr;
  }

  absl::StatusOr<StoredTensor> Get(const std::string& name, ElementType type,
                                   const Shape& shape) const {
    MOE_ASSIGN_OR_RETURN(const StoredTensor tensor,
                         reader_.Get(prefix_ + name));
    MOE_RETURN_IF_ERROR(tensor.ExpectType(type));
    MOE_RETURN_IF_ERROR(tensor.ExpectShape(shape));
    return tensor;
  }

  template <typename T>
  absl::Status Read(const std::string& name, const Shape& shape, T* to) const {
    MOE_ASSIGN_OR_RETURN(const StoredTensor tensor,
                         Get(name, ElementTypeOf<T>(), shape));
    return tensor.Read(0, tensor.size(), to);
  }

  // In the shape of `spec`, which may hold only some of the layer's `experts`.
  absl::Status ReadArray(const std::string& name, const ParameterSpec& spec,
                         int64_t experts, float* to) const {
    if (spec.held.empty()) return Read(name, spec.shape, to);
    Shape shape = spec.shape;
    shape.front() = experts;
    MOE_ASSIGN_OR_RETURN(const StoredTensor tensor,
                         Get(name, ElementType::kF32, shape));
    const int64_t size = tensor.size() / experts;
    for (const int32_t expert : spec.held) {
      MOE_RETURN_IF_ERROR(tensor.Read(expert * size, size, to));
      to += size;
    }
    return absl::OkStatus();
  }

  absl::Status ReadCounts(const std::string& name, const Shape& shape,
                          std::span<int64_t> counts) const {
    MOE_RETURN_IF_ERROR(Read(name, shape, counts.data()));
    // Leaves room to sum them and to count on.
    const int64_t most =
        std::numeric_limits<int64_t>::max() / 2 / std::ssize(counts);
    for (const int64_t count : counts) {
      if (count < 0 || count > most) {
        return reader_.Find(prefix_ + name)
            ->Error(absl::StrCat("holds ", count, ", which is not a count"));
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<int64_t> Count(const std::string& name) const {
    int64_t count = 0;
    MOE_RETURN_IF_ERROR(ReadCounts(name, {}, {&count, 1}));
    return count;
  }

  absl::StatusOr<Load> ReadLoad(const std::string& name,
                                int64_t experts) const {
    Load load(experts);
    MOE_RETURN_IF_ERROR(ReadCounts(name + ".counts", {experts}, load.counts));
    MOE_ASSIGN_OR_RETURN(load.tokens, Count(name + ".tokens"));
    return load;
  }

  // After the parameter has its values.
  absl::Status ReadState(Context& context, AdamWState& state,
                         int64_t experts = 0) const {
    const ParameterSpec& spec = state.parameter().spec();
    const std::string name = "adamw." + spec.name;
    MOE_ASSIGN_OR_RETURN(const int64_t steps, Count(name + ".steps"));
    if (steps == 0) return absl::OkStatus();
    MOE_RETURN_IF_ERROR(state.Prepare(context));
    state.set_steps(steps);
    for (int array = 0; array < AdamWState::kArrays; ++array) {
      const std::string tensor = name + kArrayNames[array];
      if (array == AdamWState::kMasterWeights &&
          !(state.master_is_current() && Has(tensor)))
        continue;
      MOE_RETURN_IF_ERROR(
          ReadArray(tensor, spec, experts,
                    state.mutable_values(AdamWState::Array(array)).data()));
    }
    return absl::OkStatus();
  }

  absl::Status ReadProgress(Context& context, Trainer& trainer) const {
    MOE_ASSIGN_OR_RETURN(trainer.progress().steps, Count("steps"));
    MOE_RETURN_IF_ERROR(
        Read("random_counter", {}, &trainer.progress().random_counter));
    const int64_t experts = trainer.layer().routing_choices();
    MOE_ASSIGN_OR_RETURN(Load window, ReadLoad("window", experts));
    MOE_ASSIGN_OR_RETURN(Load lifetime, ReadLoad("lifetime", experts));
    const auto* observer =
        dynamic_cast<const Observer*>(&trainer.layer().router());
    if (observer != nullptr && Has("window.observed")) {
      window.observed.resize(observer->sums());
      MOE_RETURN_IF_ERROR(
          Read("window.observed", {observer->sums()}, window.observed.data()));
    }
    trainer.load() = LoadStatistics(std::move(window), std::move(lifetime));
    if (trainer.progress().steps > 0)
      MOE_RETURN_IF_ERROR(trainer.optimizer().CheckRoom());
    for (AdamWState& state : trainer.optimizer().states()) {
      MOE_RETURN_IF_ERROR(
          ReadState(context, state, trainer.layer().config().experts.count));
    }
    return absl::OkStatus();
  }

 private:
  const SafetensorsReader& reader_;
  std::string prefix_;
};

}  // namespace

void CheckpointWriter::AddStates(const std::string& prefix,
                                 const AdamW& optimizer,
                                 const Partition* partition) {
  for (const AdamWState& state : optimizer.states()) {
    const ParameterSpec& spec = state.parameter().spec();
    const std::string name = absl::StrCat(prefix, "adamw.", spec.name);
    AddScalar(writer_.whole(), name + ".steps", state.steps());
    status_.Update(CatchFailures([&] { return CheckFinite(state); }));
    if (state.steps() == 0) continue;
    for (int array = 0; array < AdamWState::kArrays; ++array) {
      if (array == AdamWState::kMasterWeights && !state.master_is_current())
        continue;
      AddArray(writer_, name + kArrayNames[array], spec, partition,
               state.values(AdamWState::Array(array)));
    }
  }
}

void CheckpointWriter::AddTrainer(const Trainer& trainer) {
  const std::string prefix = TrainerPrefix(layers_);
  AddLayer(writer_, context_, layers_++, StoredLayer::Of(trainer.layer()));
  TrainerOptions options = trainer.options();
  status_.Update(options.Check());
  for (const auto& [name, value] : NamedOptions(options)) {
    AddScalar(writer_.whole(), prefix + name, *value);
  }
  writer_.whole().SetMetadata(prefix + "frozen",
                              absl::StrJoin(trainer.frozen(), ","));
  AddScalar(writer_.whole(), prefix + "steps", trainer.progress().steps);
  AddScalar(writer_.whole(), prefix + "random_counter",
            trainer.progress().random_counter);
  AddCounts(writer_.whole(), prefix + "window", trainer.load().window());
  AddCounts(writer_.whole(), prefix + "lifetime", trainer.load().lifetime());
  AddStates(prefix, trainer.optimizer(), trainer.layer().partition());
}

void CheckpointWriter::AddOptimizer(const std::string& name,
                                    const AdamW& optimizer) {
  const std::string prefix = OptimizerPrefix(name);
  for (const AdamWState& state : optimizer.states()) {
    const Parameter& parameter = state.parameter();
    if (!parameter.spec().held.empty()) {
      status_.Update(
          Invalid(parameter.spec().name,
                  " is divided among ranks: add its trainer instead"));
      return;
    }
    writer_.whole().Add(
        prefix + parameter.spec().name, ElementType::kF32,
        parameter.spec().shape, [&parameter](OutputFile& file) {
          const std::vector<float> values = parameter.ToFloats();
          return file.Write(values.data(),
                            std::ssize(values) * SizeOf(DType::kF32));
        });
  }
  AddStates(prefix, optimizer, nullptr);
}

void CheckpointWriter::SetNotes(const Json::Value& notes) {
  writer_.whole().SetMetadata(kNotesKey, ToJsonText(notes));
}

absl::Status CheckpointWriter::Write(const std::filesystem::path& path) const {
  return writer_.Write(path, Within(path.string(), status_));
}

absl::StatusOr<CheckpointReader> CheckpointReader::Open(
    const std::filesystem::path& path) {
  MOE_ASSIGN_OR_RETURN(LayerFile file, LayerFile::Open(path));
  if (!Section(file.reader(), TrainerPrefix(0)).Has("steps")) {
    return Invalid(path.string(), ": holds layers, but no state of training");
  }
  return CheckpointReader(std::move(file));
}

absl::StatusOr<Load> CheckpointReader::LifetimeLoad(int64_t index) const {
  MOE_ASSIGN_OR_RETURN(const StoredLayer stored, file_.Layer(index));
  return Section(file_.reader(), TrainerPrefix(index))
      .ReadLoad("lifetime", stored.config.routing_choices());
}

absl::StatusOr<Trainer> CheckpointReader::LoadTrainer(
    Context& context, int64_t index, const BackendConfig& backend,
    const Parallelism& parallelism) const {
  absl::StatusOr<Trainer> trainer =
      ReadTrainer(context, index, backend, parallelism);
  MOE_RETURN_IF_ERROR(parallelism.Report(trainer.status()));
  return trainer;
}

absl::StatusOr<Trainer> CheckpointReader::ReadTrainer(
    Context& context, int64_t index, const BackendConfig& backend,
    const Parallelism& parallelism) const {
  MOE_ASSIGN_OR_RETURN(const StoredLayer stored, file_.Layer(index));
  const SafetensorsReader& reader = file_.reader();
  const Section section(reader, TrainerPrefix(index));
  TrainerOptions options;
  for (const auto& [name, value] : NamedOptions(options)) {
    if (name == std::string_view(kRouterLossOption) && !section.Has(name))
      continue;
    MOE_RETURN_IF_ERROR(section.Read(name, {}, value));
  }
  MOE_ASSIGN_OR_RETURN(const std::string frozen,
                       reader.Metadata(TrainerPrefix(index) + "frozen"));
  LayerConfig config = stored.config;
  config.backend = backend;
  MOE_ASSIGN_OR_RETURN(MoELayer layer,
                       stored.Load(context, config, parallelism));
  absl::StatusOr<Trainer> trainer =
      Trainer::Create(std::move(layer), options,
                      absl::StrSplit(frozen, ',', absl::SkipEmpty()));
  MOE_RETURN_IF_ERROR(Within(reader.path(), trainer.status()));
  MOE_RETURN_IF_ERROR(section.ReadProgress(context, *trainer));
  if (parallelism.ranks != nullptr) {
    MOE_RETURN_IF_ERROR(parallelism.ranks->CheckSame(
        "the checkpoint's step", absl::StrCat(trainer->progress().steps)));
  }
  return trainer;
}

absl::Status CheckpointReader::LoadOptimizer(Context& context,
                                             const std::string& name,
                                             AdamW& optimizer) const {
  const Section section(file_.reader(), OptimizerPrefix(name));
  return CatchFailures([&] {
    for (AdamWState& state : optimizer.states()) {
      const ParameterSpec& spec = state.parameter().spec();
      std::vector<float> values(spec.size());
      MOE_RETURN_IF_ERROR(section.Read(spec.name, spec.shape, values.data()));
      MOE_RETURN_IF_ERROR(state.parameter().Assign(context, values));
      MOE_RETURN_IF_ERROR(section.ReadState(context, state));
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<Json::Value> CheckpointReader::Notes() const {
  const absl::StatusOr<std::string> text = file_.reader().Metadata(kNotesKey);
  absl::StatusOr<Json::Value> notes = ParseJson(text.value_or("null"));
  MOE_RETURN_IF_ERROR(Within(
      absl::StrCat(file_.reader().path(), ": ", kNotesKey), notes.status()));
  return notes;
}

absl::Status SaveCheckpoint(Context& context, const Trainer& trainer,
                            const std::filesystem::path& path) {
  CheckpointWriter writer(context);
  writer.AddTrainer(trainer);
  return writer.Write(path);
}

absl::StatusOr<Trainer> LoadCheckpoint(Context& context,
                                       const std::filesystem::path& path,
                                       const BackendConfig& backend,
                                       const Parallelism& parallelism) {
  absl::StatusOr<CheckpointReader> reader = CheckpointReader::Open(path);
  if (reader.ok() && reader->layers() != 1) {
    reader = Invalid(path.string(), ": holds ", reader->layers(),
                     " layers; choose one with CheckpointReader::LoadTrainer");
  }
  MOE_RETURN_IF_ERROR(parallelism.Report(reader.status()));
  return reader->LoadTrainer(context, 0, backend, parallelism);
}

}  // namespace moe
