// Writes one ordinary safetensors file from several ranks. All make the same
// declarations and call Write() together. Rank 0 writes, and fetches the
// experts of the others one at a time. With no ranks it is a plain writer.

#ifndef MOE_IO_GATHERING_WRITER_H_
#define MOE_IO_GATHERING_WRITER_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "moe/io/safetensors_writer.h"
#include "moe/parallel/partition.h"

namespace moe {

class GatheringWriter {
 public:
  // Stores the bytes of the i-th of the experts that this rank holds.
  using ExpertSource = std::function<absl::Status(int64_t i, std::span<char>)>;

  GatheringWriter() = default;
  GatheringWriter(const GatheringWriter&) = delete;
  GatheringWriter& operator=(const GatheringWriter&) = delete;

  // For metadata and for the tensors that rank 0 has whole.
  SafetensorsWriter& whole() { return writer_; }

  // The first dimension of `shape` counts this rank's experts. All partitions
  // are of the same ranks, and are borrowed until Write() returns.
  void AddDivided(const Partition& partition, std::string name,
                  ElementType type, Shape shape, ExpertSource source);

  // If `ready` is an error on any rank, nothing is written. All ranks get the
  // outcome. Only rank 0 uses `path`.
  absl::Status Write(const std::filesystem::path& path,
                     const absl::Status& ready = absl::OkStatus()) const;

 private:
  struct Divided {
    const Partition* partition;
    int64_t rows;  // Of one expert.
    int64_t row_bytes;
    ExpertSource source;
  };

  // Brings an expert's bytes to `bytes` on rank 0.
  absl::Status Fetch(const Divided& tensor, int64_t expert,
                     std::vector<char>& bytes) const;
  absl::Status AppendExperts(int64_t tensor, OutputFile& file) const;
  // On the other ranks: answers rank 0 until it is done.
  absl::Status Serve(Ranks& ranks) const;

  SafetensorsWriter writer_;
  std::vector<Divided> divided_;
};

}  // namespace moe

#endif  // MOE_IO_GATHERING_WRITER_H_
