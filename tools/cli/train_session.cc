#include "tools/cli/train_session.h"

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "moe/base/status.h"
#include "moe/config/json.h"
#include "moe/config/options.h"
#include "moe/training/checkpoint.h"
#include "tools/cli/common_flags.h"
#include "tools/cli/job.h"
#include "tools/cli/training_flags.h"

namespace moe::cli {
namespace {

constexpr int64_t kDefaultSteps = 3000;

// What a checkpoint needs beside the run itself.
struct Notes {
  static absl::StatusOr<Notes> FromJson(const Json::Value& json) {
    if (json.isNull()) return Invalid("was not written by `moe train`");
    Options options("training.notes", json);
    Notes notes = {options.String("backend", "", ""),
                   options.String("text", "", ""),
                   options.String("fingerprint", "", ""),
                   options.Int("batch", std::nullopt, "",
                               {1, RunSettings::kMostSequences}),
                   options.Int("last_step", std::nullopt, "", {1, kMostSteps})};
    if (!absl::CUnescape(notes.text, &notes.text))
      options.Refuse("text", "is not an escaped path");
    MOE_RETURN_IF_ERROR(options.status());
    return notes;
  }

  Json::Value ToJson() const {
    Json::Value json;
    json["backend"] = backend;
    json["text"] = absl::CEscape(text);  // A path need not be UTF-8.
    json["fingerprint"] = fingerprint;
    json["batch"] = sequences;
    json["last_step"] = last_step;
    return json;
  }

  std::string backend;
  std::string text;
  std::string fingerprint;
  int64_t sequences;
  int64_t last_step;
};

// All the flags, applied to `settings`.
absl::StatusOr<RunSettings> ChooseSettings(RunSettings settings) {
  MOE_ASSIGN_OR_RETURN(const ChosenLayer chosen,
                       ChooseLayer(ToJsonText(settings.layer.ToJson())));
  settings.layer = chosen.config;
  return WithTrainingFlags(std::move(settings));
}

absl::StatusOr<RunSettings> ChooseSettingsOfNewRun(const std::string& backend) {
  const std::string router = absl::GetFlag(FLAGS_router);
  const bool known = Registry<Router>::Global().Find(router).ok();
  RunSettings settings = {
      SmallLayerConfig(known ? router : "sigmoid_aux_free")};
  settings.layer.backend.type = backend;
  return ChooseSettings(std::move(settings));
}

absl::Status CheckSavedBackend(const std::string& path,
                               const std::string& backend) {
  if (!absl::GetFlag(FLAGS_backend).empty() ||
      !absl::GetFlag(FLAGS_config).empty()) {
    return absl::OkStatus();
  }
  return Within(absl::StrCat(path, " was trained on the backend \"", backend,
                             "\", for which --backend can name another"),
                Registry<Backend>::Global().Find(backend).status());
}

absl::Status CheckSameModel(const RunSettings& saved,
                            const RunSettings& asked) {
  Json::Value was = saved.layer.ToJson();
  Json::Value is = asked.layer.ToJson();
  was["layers"] = saved.layers;
  is["layers"] = asked.layers;
  for (const std::string& key : was.getMemberNames()) {
    if (key == "backend" || ToJsonText(was[key]) == ToJsonText(is[key]))
      continue;
    return UsageError(absl::StrCat(
        "--resume cannot change the model: its ", key, " is ",
        ToJsonText(was[key]), ", but the flags ask for ", ToJsonText(is[key])));
  }
  return absl::OkStatus();
}

absl::StatusOr<Corpus> ReopenCorpus(const Notes& notes) {
  if (const std::string text = absl::GetFlag(FLAGS_text); !text.empty()) {
    return OpenCorpus(text);
  }
  const auto refuse = [](const auto&... problem) {
    return Invalid("the run's text ", problem...,
                   "; name the text to go on with in --text");
  };
  absl::StatusOr<Corpus> corpus = OpenCorpus(notes.text);
  if (!corpus.ok()) return refuse("is gone (", corpus.status().message(), ")");
  MOE_ASSIGN_OR_RETURN(const std::string fingerprint, corpus->Fingerprint());
  if (fingerprint != notes.fingerprint)
    return refuse(notes.text, " has changed");
  return corpus;
}

// Also checks that all ranks have the same text.
absl::StatusOr<std::vector<Parallelism>> Divide(const Corpus& corpus,
                                                int64_t layers,
                                                int64_t choices) {
  const Job& job = Job::Current();
  if (job.ranks == nullptr) return std::vector<Parallelism>();
  MOE_ASSIGN_OR_RETURN(const std::string fingerprint, corpus.Fingerprint());
  MOE_RETURN_IF_ERROR(
      job.ranks->CheckSame("their text", "the checksum " + fingerprint));
  std::vector<Parallelism> all;
  for (int64_t layer = 0; layer < layers; ++layer) {
    MOE_ASSIGN_OR_RETURN(all.emplace_back(), job.Divide(layer, choices));
  }
  return all;
}

}  // namespace

absl::StatusOr<TrainSession> TrainSession::Start() {
  MOE_ASSIGN_OR_RETURN(const RunSettings settings,
                       ChooseSettingsOfNewRun(BackendConfig().type));
  MOE_ASSIGN_OR_RETURN(Corpus corpus, OpenCorpus(absl::GetFlag(FLAGS_text)));
  MOE_ASSIGN_OR_RETURN(
      const int64_t last_step,
      CountFlag(FLAGS_steps,
                corpus.SuitableSteps(settings.sequences, kDefaultSteps),
                kMostSteps));
  Context context(settings.layer.backend.threads);
  MOE_ASSIGN_OR_RETURN(
      const std::vector<Parallelism> parallelism,
      Divide(corpus, settings.layers, settings.layer.routing_choices()));
  MOE_ASSIGN_OR_RETURN(TrainingRun run,
                       TrainingRun::Create(context, settings, parallelism));
  return TrainSession{std::move(context), std::move(corpus), std::move(run),
                      last_step};
}

absl::StatusOr<TrainSession> TrainSession::Resume(const std::string& path) {
  MOE_ASSIGN_OR_RETURN(const CheckpointReader checkpoint,
                       CheckpointReader::Open(path));
  MOE_ASSIGN_OR_RETURN(const Json::Value json, checkpoint.Notes());
  const absl::StatusOr<Notes> notes = Notes::FromJson(json);
  MOE_RETURN_IF_ERROR(Within(path, notes.status()));
  MOE_ASSIGN_OR_RETURN(const int64_t last_step,
                       CountFlag(FLAGS_steps, notes->last_step, kMostSteps));
  MOE_ASSIGN_OR_RETURN(Corpus corpus, ReopenCorpus(*notes));

  MOE_RETURN_IF_ERROR(CheckSavedBackend(path, notes->backend));
  MOE_ASSIGN_OR_RETURN(const RunSettings machine,
                       ChooseSettingsOfNewRun(notes->backend));
  Context context(machine.layer.backend.threads);
  MOE_ASSIGN_OR_RETURN(const Load load, checkpoint.LifetimeLoad(0));
  MOE_ASSIGN_OR_RETURN(
      const std::vector<Parallelism> parallelism,
      Divide(corpus, checkpoint.layers(), std::ssize(load.counts)));
  MOE_ASSIGN_OR_RETURN(TrainingRun run,
                       TrainingRun::Resume(context, checkpoint,
                                           machine.layer.backend, parallelism));
  RunSettings saved = run.settings();
  saved.sequences = notes->sequences;
  MOE_ASSIGN_OR_RETURN(const RunSettings asked, ChooseSettings(saved));
  MOE_RETURN_IF_ERROR(CheckSameModel(saved, asked));
  MOE_RETURN_IF_ERROR(run.Retune(asked.training, asked.sequences));
  return TrainSession{std::move(context), std::move(corpus), std::move(run),
                      last_step};
}

absl::Status TrainSession::Save(const std::string& path) {
  MOE_ASSIGN_OR_RETURN(const std::string fingerprint, corpus.Fingerprint());
  const Notes notes = {run.settings().layer.backend.type,
                       corpus.path().string(), fingerprint,
                       run.settings().sequences, last_step};
  CheckpointWriter checkpoint(context);
  run.AddTo(checkpoint);
  checkpoint.SetNotes(notes.ToJson());
  return checkpoint.Write(path);
}

}  // namespace moe::cli
