#include "moe/io/gathering_writer.h"

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "moe/base/status.h"

namespace moe {
namespace {

constexpr int64_t kDone = -1;

// Returns, on every rank, the `tensor` that rank 0 asks for.
absl::StatusOr<int64_t> Request(Ranks& ranks, int64_t declared,
                                int64_t tensor) {
  std::vector<Ranks::Note> notes(ranks.size(), {tensor});
  MOE_RETURN_IF_ERROR(ranks.Meet({"saving", declared}, notes));
  return notes[0][0];
}

}  // namespace

void GatheringWriter::AddDivided(const Partition& partition, std::string name,
                                 ElementType type, Shape shape,
                                 ExpertSource source) {
  const int64_t rows = std::accumulate(shape.begin() + 1, shape.end() - 1,
                                       int64_t{1}, std::multiplies());
  const int64_t tensor = std::ssize(divided_);
  divided_.push_back(
      {&partition, rows, shape.back() * SizeOf(type), std::move(source)});
  shape.front() = partition.placement.experts();
  writer_.Add(
      std::move(name), type, std::move(shape),
      [this, tensor](OutputFile& file) { return AppendExperts(tensor, file); });
}

absl::Status GatheringWriter::Fetch(const Divided& tensor, int64_t expert,
                                    std::vector<char>& bytes) const {
  Ranks& ranks = tensor.partition->ranks();
  const int owner = tensor.partition->placement.OwnerOf(expert);
  bytes.resize(tensor.rows * tensor.row_bytes);
  if (owner == ranks.rank()) {
    const std::span<const int32_t> held = tensor.partition->held();
    MOE_RETURN_IF_ERROR(
        tensor.source(std::ranges::find(held, expert) - held.begin(), bytes));
  }
  std::vector<int64_t> sent(ranks.size());
  std::vector<int64_t> received(ranks.size());
  if (owner > 0 && ranks.rank() == owner) sent[0] = tensor.rows;
  if (owner > 0 && ranks.rank() == 0) received[owner] = tensor.rows;
  // Also for rank 0's own, so that nobody waits for more than one expert.
  return ranks.Exchange(
      {"saving an expert", expert},
      {ranks.rank() == 0 ? nullptr : bytes.data(), sent,
       ranks.rank() == 0 ? bytes.data() : nullptr, received, tensor.row_bytes});
}

absl::Status GatheringWriter::AppendExperts(int64_t tensor,
                                            OutputFile& file) const {
  const Partition& partition = *divided_[tensor].partition;
  MOE_RETURN_IF_ERROR(
      Request(partition.ranks(), std::ssize(divided_), tensor).status());
  std::vector<char> bytes;
  for (int64_t expert = 0; expert < partition.placement.experts(); ++expert) {
    MOE_RETURN_IF_ERROR(Fetch(divided_[tensor], expert, bytes));
    MOE_RETURN_IF_ERROR(file.Write(bytes.data(), std::ssize(bytes)));
  }
  return absl::OkStatus();
}

absl::Status GatheringWriter::Serve(Ranks& ranks) const {
  std::vector<char> bytes;
  while (true) {
    MOE_ASSIGN_OR_RETURN(const int64_t tensor,
                         Request(ranks, std::ssize(divided_), kDone));
    if (tensor == kDone) return absl::OkStatus();
    const int64_t experts = divided_[tensor].partition->placement.experts();
    for (int64_t expert = 0; expert < experts; ++expert)
      MOE_RETURN_IF_ERROR(Fetch(divided_[tensor], expert, bytes));
  }
}

absl::Status GatheringWriter::Write(const std::filesystem::path& path,
                                    const absl::Status& ready) const {
  if (divided_.empty()) return ready.ok() ? writer_.Write(path) : ready;
  Ranks& ranks = divided_.front().partition->ranks();
  return ranks.Report(CatchFailures([&] {
    MOE_RETURN_IF_ERROR(ready);
    MOE_RETURN_IF_ERROR(ranks.Meet({"the start of saving"}));
    if (ranks.rank() > 0) return Serve(ranks);
    MOE_RETURN_IF_ERROR(writer_.Write(path));
    return Request(ranks, std::ssize(divided_), kDone).status();
  }));
}

}  // namespace moe
