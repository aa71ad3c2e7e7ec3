// How the ranks of a job reach each other. Implement it to run on another
// engine; transports/ has MPI and threads.
//
// Every rank makes the same calls in the same order, with sizes that agree:
// Ranks sees to that. A call returns when this rank's buffers are free again.
// It must fail, rather than wait for ever, if another rank is gone. After a
// failure no further call is made.

#ifndef MOE_PARALLEL_TRANSPORT_H_
#define MOE_PARALLEL_TRANSPORT_H_

#include <cstdint>
#include <span>

#include "absl/status/status.h"

namespace moe {

// Items for each rank in turn, with no gaps, and room for those from each.
struct Parcel {
  const void* sent;
  std::span<const int64_t> sent_counts;  // [ranks]
  void* received;
  std::span<const int64_t> received_counts;  // [ranks]
  int64_t item_bytes;
  bool on_device = false;  // Where the items are. Counts are on the host.
};

struct Numbers {
  enum Type : uint8_t { kFloat, kDouble, kInt64 };

  int64_t bytes() const { return count * (type == kFloat ? 4 : 8); }

  void* data;
  int64_t count;
  Type type;
  bool on_device = false;
};

class Transport {
 public:
  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int ranks() const = 0;
  // If not, a GPU's rows are staged through the host.
  virtual bool takes_device_memory() const { return false; }

  // Both spans have a block of one size for each rank.
  virtual absl::Status ExchangeCounts(std::span<const int64_t> sent,
                                      std::span<int64_t> received) = 0;
  virtual absl::Status AllToAll(const Parcel& parcel) = 0;
  // Sums in place. Every rank must get the same bits.
  virtual absl::Status AllReduce(const Numbers& numbers) = 0;
};

}  // namespace moe

#endif  // MOE_PARALLEL_TRANSPORT_H_
