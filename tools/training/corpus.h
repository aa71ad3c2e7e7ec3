// The bytes that a model learns to predict. The last tenth is held out.

#ifndef TOOLS_TRAINING_CORPUS_H_
#define TOOLS_TRAINING_CORPUS_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/base/random.h"
#include "tools/training/synthetic_text.h"

namespace moe {

// Sequences of consecutive bytes. Each byte is a token: the model is to
// predict it from the few bytes before it.
struct TextBatch {
  static constexpr int64_t kSequenceLength = 32;
  static constexpr int64_t kContextBytes = 4;

  int64_t tokens() const { return std::ssize(targets); }

  std::vector<uint8_t> targets;  // [T]
  // [T, kContextBytes], the nearest first; 0 before the start of the text.
  std::vector<uint8_t> contexts;
  std::vector<int64_t> sequence_offsets = {0};
};

class Corpus {
 public:
  static Corpus Synthetic(Dependence dependence = Dependence::kLastTwo);
  // Any bytes will do, if there are enough. They are read as they are needed,
  // so the file may be of any size. Errors name it.
  static absl::StatusOr<Corpus> FromFile(const std::filesystem::path& path);

  // Absolute; empty for the synthetic text.
  const std::filesystem::path& path() const { return path_; }
  // For people, such as "notes.txt (1200 bytes)".
  const std::string& description() const { return description_; }
  // Of every byte, to notice another text on resuming.
  absl::StatusOr<std::string> Checksum() const;
  // Of the size and a sample of the bytes, which is what early checkpoints
  // hold.
  absl::StatusOr<std::string> Fingerprint() const;

  // `most` steps of that many sequences, or fewer for a text so short that a
  // model would learn it by heart. `most` is at least 50.
  int64_t SuitableSteps(int64_t sequences, int64_t most) const;

  // Sequences from random places in the training part.
  absl::StatusOr<TextBatch> TrainingBatch(RandomKey key,
                                          int64_t sequences) const;
  // The held-out part or, if that is large, an evenly spread sample of it.
  absl::StatusOr<std::vector<TextBatch>> HeldOutBatches(
      int64_t sequences_per_batch) const;

 private:
  Corpus() = default;

  int64_t training_bytes() const { return bytes_ - bytes_ / 10; }
  absl::Status AddSequence(int64_t first, int64_t length,
                           TextBatch& batch) const;

  std::filesystem::path path_;
  std::string description_;
  int64_t bytes_ = 0;
  std::function<absl::Status(int64_t offset, int64_t bytes, void* to)> read_;
};

}  // namespace moe

#endif  // TOOLS_TRAINING_CORPUS_H_
