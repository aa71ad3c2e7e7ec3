// Times loading a model's first MoE layer beside a plain read of the same
// number of bytes from the same file into fresh memory, and shows the peak
// memory.
//
//   ./bazelw run //tools/bench:load -- /absolute/path/to/MODEL [THREADS]

#include <sys/resource.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "moe/base/buffer.h"
#include "moe/base/status.h"
#include "moe/io/input_file.h"
#include "moe/pretrained/open_model.h"
#include "tools/bench/stopwatch.h"

namespace moe {
namespace {

namespace fs = std::filesystem;
using bench::Median;
using bench::Stopwatch;

constexpr int kRounds = 5;

absl::StatusOr<MoELayer> Load(const fs::path& path, int threads) {
  MOE_ASSIGN_OR_RETURN(const auto model, OpenModel(path));
  MOE_ASSIGN_OR_RETURN(StoredLayer stored,
                       model->Layer(model->Layers().front()));
  stored.config.backend.threads = threads;
  return stored.Load();
}

// On one thread, into huge pages.
absl::StatusOr<double> TimePlainRead(const fs::path& path, int64_t bytes) {
  const fs::path largest =
      std::ranges::max(FilesOfModel(path), {}, [](const fs::path& file) {
        return fs::is_regular_file(file) ? fs::file_size(file) : 0;
      });
  const Stopwatch stopwatch;
  MOE_ASSIGN_OR_RETURN(const auto file, InputFile::Open(largest));
  const Buffer memory(bytes);
  MOE_RETURN_IF_ERROR(
      file->Read(0, std::min(bytes, file->bytes()), memory.As<char>()));
  return stopwatch.Seconds() * 1e3;
}

absl::Status Measure(const fs::path& path, int threads) {
  std::vector<double> loads;
  std::vector<double> reads;
  int64_t bytes = 0;
  rusage usage = {};
  for (int round = 0; round < kRounds; ++round) {
    {
      const Stopwatch stopwatch;
      MOE_ASSIGN_OR_RETURN(const MoELayer layer, Load(path, threads));
      loads.push_back(stopwatch.Seconds() * 1e3);
      bytes = layer.Summary().bytes;
    }
    if (round == 0) getrusage(RUSAGE_SELF, &usage);
    MOE_ASSIGN_OR_RETURN(reads.emplace_back(), TimePlainRead(path, bytes));
  }
  absl::PrintF(
      "%d MB: load %.0f ms, plain read %.0f ms, ratio %.2f; peak memory %.3f x "
      "the weights\n",
      bytes / 1'000'000, Median(loads), Median(reads),
      Median(loads) / Median(reads),
      static_cast<double>(usage.ru_maxrss) * 1024 / static_cast<double>(bytes));
  return absl::OkStatus();
}

}  // namespace
}  // namespace moe

int main(int argc, char** argv) {
  int threads = 0;
  if (argc < 2 || argc > 3 ||
      (argc == 3 && !absl::SimpleAtoi(argv[2], &threads))) {
    absl::FPrintF(stderr, "usage: load MODEL [THREADS]\n");
    return 2;
  }
  const absl::Status status = moe::Measure(argv[1], threads);
  if (!status.ok()) absl::FPrintF(stderr, "%s\n", status.message());
  return status.ok() ? 0 : 1;
}
