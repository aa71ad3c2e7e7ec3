#include "tools/training/corpus.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <memory>
#include <string>
#include <system_error>
#include <vector>

#include "absl/strings/str_cat.h"
#include "moe/base/status.h"
#include "moe/base/tensor.h"
#include "moe/io/input_file.h"

namespace moe {
namespace {

constexpr int64_t kLength = TextBatch::kSequenceLength;
constexpr int64_t kContext = TextBatch::kContextBytes;
constexpr int64_t kFewestBytes = 100;
constexpr int64_t kMostHeldOutSequences = 512;

}  // namespace

Corpus Corpus::Synthetic(Dependence dependence) {
  const auto text =
      std::make_shared<const std::string>(SyntheticText(dependence));
  Corpus corpus;
  corpus.description_ = dependence == Dependence::kLastTwo
                            ? "a seeded mixture of sources"
                            : "seeded sources that each look at other places";
  corpus.bytes_ = std::ssize(*text);
  corpus.read_ = [text](int64_t offset, int64_t bytes, void* to) {
    std::memcpy(to, text->data() + offset, bytes);
    return absl::OkStatus();
  };
  return corpus;
}

absl::StatusOr<Corpus> Corpus::FromFile(const std::filesystem::path& path) {
  MOE_ASSIGN_OR_RETURN(const auto file, InputFile::Open(path));
  if (file->bytes() < kFewestBytes) {
    return Invalid(path.string(), ": has ", file->bytes(),
                   " bytes, but training needs at least ", kFewestBytes);
  }
  Corpus corpus;
  std::error_code error;
  corpus.path_ = std::filesystem::canonical(path, error);
  if (error) return Invalid(path.string(), ": ", error.message());
  corpus.description_ =
      absl::StrCat(path.filename().string(), " (", file->bytes(), " bytes)");
  corpus.bytes_ = file->bytes();
  corpus.read_ = [file](int64_t offset, int64_t bytes, void* to) {
    return file->Read(offset, bytes, to);
  };
  return corpus;
}

absl::StatusOr<std::string> Corpus::Checksum() const {
  constexpr int64_t kPieceBytes = 1 << 20;
  RandomKey hash(bytes_);
  std::vector<uint64_t> words;
  for (int64_t offset = 0; offset < bytes_; offset += kPieceBytes) {
    const int64_t bytes = std::min(kPieceBytes, bytes_ - offset);
    words.assign(CeilDiv(bytes, sizeof(uint64_t)), 0);
    MOE_RETURN_IF_ERROR(read_(offset, bytes, words.data()));
    for (const uint64_t word : words) hash = hash.Split(word);
  }
  return absl::StrCat(absl::Hex(hash.Bits(0), absl::kZeroPad16));
}

absl::StatusOr<std::string> Corpus::Fingerprint() const {
  // Covers every byte of a text of up to 1 MiB.
  constexpr int64_t kPieces = 256;
  constexpr int64_t kPieceBytes = 4096;
  const int64_t stride = std::max(bytes_ / kPieces, kPieceBytes);
  RandomKey hash(bytes_);
  std::string piece;
  for (int64_t offset = 0; offset < bytes_; offset += stride) {
    piece.resize(std::min(kPieceBytes, bytes_ - offset));
    MOE_RETURN_IF_ERROR(read_(offset, std::ssize(piece), piece.data()));
    hash = hash.Split(piece);
  }
  return absl::StrCat(absl::Hex(hash.Bits(0), absl::kZeroPad16));
}

int64_t Corpus::SuitableSteps(int64_t sequences, int64_t most) const {
  constexpr int64_t kPasses = 10;
  constexpr int64_t kFewestSteps = 50;
  return std::clamp(kPasses * training_bytes() / (sequences * kLength),
                    kFewestSteps, most);
}

absl::Status Corpus::AddSequence(int64_t first, int64_t length,
                                 TextBatch& batch) const {
  std::array<uint8_t, kContext + kLength> window = {};
  const int64_t before = std::min(first, kContext);
  MOE_RETURN_IF_ERROR(
      read_(first - before, before + length, &window[kContext - before]));
  for (int64_t i = kContext; i < kContext + length; ++i) {
    batch.targets.push_back(window[i]);
    for (int64_t back = 1; back <= kContext; ++back) {
      batch.contexts.push_back(window[i - back]);
    }
  }
  batch.sequence_offsets.push_back(batch.tokens());
  return absl::OkStatus();
}

absl::StatusOr<TextBatch> Corpus::TrainingBatch(RandomKey key,
                                                int64_t sequences) const {
  const uint64_t starts = training_bytes() - kLength + 1;
  TextBatch batch;
  for (int64_t i = 0; i < sequences; ++i) {
    MOE_RETURN_IF_ERROR(AddSequence(static_cast<int64_t>(key.Bits(i) % starts),
                                    kLength, batch));
  }
  return batch;
}

absl::StatusOr<std::vector<TextBatch>> Corpus::HeldOutBatches(
    int64_t sequences_per_batch) const {
  const int64_t available = CeilDiv(bytes_ - training_bytes(), kLength);
  const int64_t sequences = std::min(available, kMostHeldOutSequences);
  std::vector<TextBatch> batches(CeilDiv(sequences, sequences_per_batch));
  for (int64_t i = 0; i < sequences; ++i) {
    const int64_t first =
        training_bytes() + i * available / sequences * kLength;
    // Dealt in turn, so that each batch is as mixed as one in training.
    MOE_RETURN_IF_ERROR(AddSequence(first, std::min(kLength, bytes_ - first),
                                    batches[i % batches.size()]));
  }
  return batches;
}

}  // namespace moe
