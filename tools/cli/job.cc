#include "tools/cli/job.h"

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_format.h"
#include "moe/base/status.h"
#include "moe/training/checkpoint.h"

namespace moe::cli {
namespace {

absl::StatusOr<std::vector<int64_t>> CountChoices(const StoredTensor& table,
                                                  int64_t choices) {
  MOE_ASSIGN_OR_RETURN(const std::vector<int64_t> ids, table.Integers());
  std::vector<int64_t> load(choices);
  for (const int64_t id : ids) {
    if (id < -1 || id >= choices) {
      return table.Error(absl::StrCat("holds ", id, ", but the layer has ",
                                      choices, " experts"));
    }
    if (id >= 0) ++load[id];
  }
  return load;
}

absl::StatusOr<std::vector<int64_t>> ReadLoad(const std::string& path,
                                              int64_t layer, int64_t choices) {
  MOE_ASSIGN_OR_RETURN(const SafetensorsReader file,
                       SafetensorsReader::Open(path));
  if (const StoredTensor* table = file.Find("topk_ids"))
    return CountChoices(*table, choices);
  if (!LayerFile::Recognizes(file)) {
    return Invalid(path, ": is neither a checkpoint nor the output of `run`");
  }
  MOE_ASSIGN_OR_RETURN(const CheckpointReader checkpoint,
                       CheckpointReader::Open(path));
  MOE_ASSIGN_OR_RETURN(const Load load, checkpoint.LifetimeLoad(layer));
  return load.counts;
}

}  // namespace

Job& Job::Current() {
  static absl::NoDestructor<Job> job;
  return *job;
}

absl::StatusOr<Parallelism> Job::Divide(int64_t layer, int64_t choices,
                                        Combine fallback) const {
  Parallelism parallelism{.ranks = ranks,
                          .combine = combine.value_or(fallback)};
  if (place_by.empty()) return parallelism;
  const auto load = ReadLoad(place_by, layer, choices);
  MOE_RETURN_IF_ERROR(Within("--place-by", load.status()));
  parallelism.load = *load;
  return parallelism;
}

std::string RankLoadText(const Partition* partition,
                         std::span<const int64_t> load) {
  if (partition == nullptr) return "";
  return absl::StrFormat("  ranks: %d; the busiest over the mean: %.2f\n",
                         partition->ranks().size(),
                         partition->placement.Imbalance(load));
}

}  // namespace moe::cli
