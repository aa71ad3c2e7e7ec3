#include "tools/cli/train_session.h"

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "moe/base/status.h"
#include "moe/config/json.h"
#include "moe/config/options.h"
#include "moe/training/checkpoint.h"
#include "tools/cli/job.h"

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
                   options.String("checksum", "", ""),
                   options.Int("batch", std::nullopt, "",
                               {1, RunSettings::kMostSequences}),
                   options.Int("last_step", std::nullopt, "", {1, kMostSteps}),
                   options.String("fingerprint", "", "")};
    if (!absl::CUnescape(notes.text, &notes.text))
      options.Refuse("text", "is not an escaped path");
    MOE_RETURN_IF_ERROR(options.status());
    return notes;
  }

  Json::Value ToJson() const {
    Json::Value json;
    json["backend"] = backend;
    json["text"] = absl::CEscape(text);  // A path need not be UTF-8.
    json["checksum"] = checksum;
    json["batch"] = sequences;
    json["last_step"] = last_step;
    return json;
  }

  std::string backend;
  std::string text;
  std::string checksum;
  int64_t sequences;
  int64_t last_step;
  std::string fingerprint;  // In place of the checksum, in early files.
};

// All the flags, applied to `settings`, which errors say are from `origin`.
absl::StatusOr<RunSettings> ChooseSettings(const SessionFlags& flags,
                                           RunSettings settings,
                                           const std::string& origin) {
  MOE_ASSIGN_OR_RETURN(
      const ChosenLayer chosen,
      flags.layer.Choose({.config = settings.layer, .origin = origin}));
  settings.layer = chosen.config;
  return flags.training.Apply(std::move(settings));
}

RunSettings BuiltInSettings(const std::string& router) {
  const bool known = Registry<Router>::Global().Find(router).ok();
  return {SmallLayerConfig(known ? router : "sigmoid_aux_free")};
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

absl::Status RefuseText(const auto&... problem) {
  return Invalid("the run's text ", problem...,
                 "; name the text to go on with in --text");
}

absl::StatusOr<Corpus> ReopenCorpus(const Notes& notes) {
  absl::StatusOr<Corpus> corpus = OpenCorpus(notes.text);
  if (corpus.ok()) return corpus;
  return RefuseText("is gone (", corpus.status().message(), ")");
}

absl::Status CheckSameText(const Notes& notes, const Corpus& corpus,
                           const std::string& checksum) {
  bool same = checksum == notes.checksum;
  if (notes.checksum.empty()) {
    MOE_ASSIGN_OR_RETURN(const std::string sampled, corpus.Fingerprint());
    same = sampled == notes.fingerprint;
  }
  return same ? absl::OkStatus() : RefuseText(notes.text, " has changed");
}

// Also checks that all ranks have the same text.
absl::StatusOr<std::vector<Parallelism>> Divide(const std::string& checksum,
                                                int64_t layers,
                                                int64_t choices) {
  const Job& job = Job::Current();
  if (job.ranks == nullptr) return std::vector<Parallelism>();
  MOE_RETURN_IF_ERROR(
      job.ranks->CheckSame("their text", "the checksum " + checksum));
  std::vector<Parallelism> all;
  for (int64_t layer = 0; layer < layers; ++layer) {
    MOE_ASSIGN_OR_RETURN(all.emplace_back(), job.Divide(layer, choices));
  }
  return all;
}

}  // namespace

absl::StatusOr<TrainSession> TrainSession::Start(const SessionFlags& flags) {
  MOE_ASSIGN_OR_RETURN(
      const RunSettings settings,
      ChooseSettings(flags, BuiltInSettings(flags.layer.router),
                     "the built-in config"));
  MOE_ASSIGN_OR_RETURN(Corpus corpus, OpenCorpus(flags.training.text));
  MOE_ASSIGN_OR_RETURN(const std::string checksum, corpus.Checksum());
  MOE_ASSIGN_OR_RETURN(
      const int64_t last_step,
      CountFlag("--steps", flags.training.steps,
                corpus.SuitableSteps(settings.sequences, kDefaultSteps),
                kMostSteps));
  Context context(settings.layer.backend.threads);
  MOE_ASSIGN_OR_RETURN(
      const std::vector<Parallelism> parallelism,
      Divide(checksum, settings.layers, settings.layer.routing_choices()));
  MOE_ASSIGN_OR_RETURN(TrainingRun run,
                       TrainingRun::Create(context, settings, parallelism));
  return TrainSession{std::move(context), std::move(corpus), checksum,
                      std::move(run), last_step};
}

absl::StatusOr<TrainSession> TrainSession::Resume(const SessionFlags& flags,
                                                  const std::string& path) {
  MOE_ASSIGN_OR_RETURN(const CheckpointReader checkpoint,
                       CheckpointReader::Open(path));
  MOE_ASSIGN_OR_RETURN(const Json::Value json, checkpoint.Notes());
  const absl::StatusOr<Notes> notes = Notes::FromJson(json);
  MOE_RETURN_IF_ERROR(Within(path, notes.status()));
  MOE_ASSIGN_OR_RETURN(
      const int64_t last_step,
      CountFlag("--steps", flags.training.steps, notes->last_step, kMostSteps));
  const std::string& text = flags.training.text;
  MOE_ASSIGN_OR_RETURN(Corpus corpus,
                       text.empty() ? ReopenCorpus(*notes) : OpenCorpus(text));
  MOE_ASSIGN_OR_RETURN(const std::string checksum, corpus.Checksum());
  if (text.empty())
    MOE_RETURN_IF_ERROR(CheckSameText(*notes, corpus, checksum));

  RunSettings machine = BuiltInSettings(flags.layer.router);
  machine.layer.backend.type = notes->backend;
  MOE_ASSIGN_OR_RETURN(machine, ChooseSettings(flags, machine, path));
  Context context(machine.layer.backend.threads);
  MOE_ASSIGN_OR_RETURN(const Load load, checkpoint.LifetimeLoad(0));
  MOE_ASSIGN_OR_RETURN(
      const std::vector<Parallelism> parallelism,
      Divide(checksum, checkpoint.layers(), std::ssize(load.counts)));
  MOE_ASSIGN_OR_RETURN(TrainingRun run,
                       TrainingRun::Resume(context, checkpoint,
                                           machine.layer.backend, parallelism));
  RunSettings saved = run.settings();
  saved.sequences = notes->sequences;
  MOE_ASSIGN_OR_RETURN(const RunSettings asked,
                       ChooseSettings(flags, saved, path));
  MOE_RETURN_IF_ERROR(CheckSameModel(saved, asked));
  MOE_RETURN_IF_ERROR(run.Retune(asked.training, asked.sequences));
  return TrainSession{std::move(context), std::move(corpus), checksum,
                      std::move(run), last_step};
}

absl::Status TrainSession::Save(const std::string& path) {
  const Notes notes = {run.settings().layer.backend.type,
                       corpus.path().string(), checksum,
                       run.settings().sequences, last_step};
  CheckpointWriter checkpoint(context);
  run.AddTo(checkpoint);
  checkpoint.SetNotes(notes.ToJson());
  return checkpoint.Write(path);
}

}  // namespace moe::cli
