// The processes that share a job, and what they do together. Every rank must
// make the same calls in the same order, from one thread at a time.
//
// Each call begins with a meeting: an exchange of a few words of fixed size,
// which say what each rank is about to do, or that it has failed. So ranks that
// disagree, or of which one has failed, all get the same error instead of
// waiting or exchanging garbage, and may go on afterwards. Only an error of the
// transport is final.

#ifndef MOE_PARALLEL_RANKS_H_
#define MOE_PARALLEL_RANKS_H_

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/parallel/transport.h"

namespace moe {

// What a rank is about to do. Ranks must agree on both members.
struct Purpose {
  std::string_view name;  // Completes "rank 1 is at ...".
  int64_t detail = 0;
};

class Ranks {
 public:
  // What one rank tells another at a meeting.
  using Note = std::array<int64_t, 6>;

  explicit Ranks(std::unique_ptr<Transport> transport);

  int rank() const { return transport_->rank(); }
  int size() const { return transport_->ranks(); }
  bool takes_device_memory() const { return transport_->takes_device_memory(); }

  // This rank's part of `count` items, when ranks take even runs in turn.
  int64_t FirstOf(int64_t count) const { return count * rank() / size(); }
  int64_t ShareOf(int64_t count) const {
    return count * (rank() + 1) / size() - FirstOf(count);
  }

  // Waits for all. `notes` is empty, or has a note for each rank, which is
  // replaced by the note from that rank.
  absl::Status Meet(Purpose purpose, std::span<Note> notes = {});
  absl::Status Exchange(Purpose purpose, const Parcel& parcel);
  absl::Status Sum(Purpose purpose, const Numbers& numbers);
  absl::Status Sum(std::string_view name, std::span<float> values);
  absl::Status Sum(std::string_view name, std::span<double> values);
  absl::Status Sum(std::string_view name, std::span<int64_t> values);
  // Every rank's `text`.
  absl::StatusOr<std::vector<std::string>> Collect(Purpose purpose,
                                                   std::string_view text);
  // An error that shows two of the values, unless all ranks pass the same.
  absl::Status CheckSame(std::string_view what, std::string_view value);

  // If `status` is an error that only this rank knows of, makes the others'
  // next call fail with it, whatever that call is. Returns the shared error.
  absl::Status Report(const absl::Status& status);
  // The last call of a job, or of a part of it. Waits until every rank has come
  // here, by whatever way, and returns the first error of any.
  absl::Status Finish(const absl::Status& status);

  // The transport's error, after which every call fails.
  const absl::Status& broken() const { return broken_; }
  // The same on every rank, so it can name an occasion.
  int64_t meetings() const { return meetings_; }
  // Of the parcels, and only what left this rank.
  int64_t bytes_sent() const { return bytes_sent_; }

 private:
  // Tells every rank the purpose, the outcome so far and its note.
  absl::Status Convene(Purpose purpose, const absl::Status& own,
                       std::span<Note> notes);
  bool AllCameFor(Purpose purpose) const;
  // The error of a meeting that went wrong.
  absl::Status Explain(Purpose purpose, const absl::Status& own);
  absl::StatusOr<std::vector<std::string>> AllTexts(std::string_view text);
  absl::Status Checked(const absl::Status& status);

  std::unique_ptr<Transport> transport_;
  std::vector<int64_t> said_;
  std::vector<int64_t> heard_;
  absl::Status broken_;
  bool last_meeting_failed_ = false;
  int64_t meetings_ = 0;
  int64_t bytes_sent_ = 0;
};

// For code that also runs with no ranks, where `ranks` is null.
absl::Status SumOverRanks(Ranks* ranks, std::string_view name,
                          std::span<double> values);
absl::StatusOr<bool> OnAnyRank(Ranks* ranks, std::string_view name, bool value);

}  // namespace moe

#endif  // MOE_PARALLEL_RANKS_H_
