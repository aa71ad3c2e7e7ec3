#include "transports/mpi.h"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "moe/base/status.h"

namespace moe {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr int64_t kMostItems = std::numeric_limits<int>::max();

absl::Status StatusOf(int code) {
  if (code == MPI_SUCCESS) return absl::OkStatus();
  std::string text(MPI_MAX_ERROR_STRING, '\0');
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  return absl::UnavailableError(absl::StrCat("MPI: ", text.substr(0, length)));
}

absl::Status CheckThreadLevel() {
  int started = 0;
  int level = MPI_THREAD_SINGLE;
  MPI_Initialized(&started);
  if (started != 0) MPI_Query_thread(&level);
  if (level < MPI_THREAD_FUNNELED) {
    return absl::FailedPreconditionError(
        "a layer has worker threads: start MPI with MPI_Init_thread, which "
        "must grant MPI_THREAD_FUNNELED or more");
  }
  int on_main_thread = 0;
  MPI_Is_thread_main(&on_main_thread);
  if (on_main_thread != 0 || level >= MPI_THREAD_SERIALIZED)
    return absl::OkStatus();
  return absl::FailedPreconditionError(
      "MPI has granted MPI_THREAD_FUNNELED: make this call from the thread "
      "that started MPI, or ask MPI_Init_thread for MPI_THREAD_SERIALIZED");
}

// One side of an MPI_Alltoallv.
struct Blocks {
  // Returns the number of items.
  int64_t Set(std::span<const int64_t> items) {
    counts.assign(items.begin(), items.end());
    starts.clear();
    int64_t total = 0;
    for (const int64_t count : items) {
      starts.push_back(static_cast<int>(total));
      total += count;
    }
    return total;
  }

  std::vector<int> counts;
  std::vector<int> starts;
};

class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(Seconds time_limit) : time_limit_(time_limit) {}

  ~MpiTransport() override {
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (finalized == 0 && !stuck_ && communicator_ != MPI_COMM_NULL &&
        CheckThreadLevel().ok())
      MPI_Comm_free(&communicator_);
  }

  absl::Status Join(MPI_Comm communicator) {
    MOE_RETURN_IF_ERROR(CheckThreadLevel());
    MOE_RETURN_IF_ERROR(
        Wait(MPI_Comm_idup(communicator, &communicator_, &request_), 0));
    MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
    MPI_Comm_rank(communicator_, &rank_);
    MPI_Comm_size(communicator_, &ranks_);
    return absl::OkStatus();
  }

  int rank() const override { return rank_; }
  int ranks() const override { return ranks_; }

  absl::Status ExchangeCounts(std::span<const int64_t> sent,
                              std::span<int64_t> received) override {
    MOE_RETURN_IF_ERROR(CheckThreadLevel());
    const int block = static_cast<int>(sent.size()) / ranks_;
    return Wait(MPI_Ialltoall(sent.data(), block, MPI_INT64_T, received.data(),
                              block, MPI_INT64_T, communicator_, &request_),
                0);
  }

  absl::Status AllToAll(const Parcel& parcel) override {
    MOE_RETURN_IF_ERROR(CheckThreadLevel());
    const int64_t items = std::max(sent_.Set(parcel.sent_counts),
                                   received_.Set(parcel.received_counts));
    if (std::max(items, parcel.item_bytes) > kMostItems) {
      return Invalid("MPI cannot exchange ", items, " items of ",
                     parcel.item_bytes, " bytes");
    }
    MPI_Datatype item = MPI_DATATYPE_NULL;
    MPI_Type_contiguous(static_cast<int>(parcel.item_bytes), MPI_BYTE, &item);
    MPI_Type_commit(&item);
    // MPI refuses two buffers at one address, even if one is empty.
    const void* sent = parcel.sent == parcel.received ? this : parcel.sent;
    const int code =
        MPI_Ialltoallv(sent, sent_.counts.data(), sent_.starts.data(), item,
                       parcel.received, received_.counts.data(),
                       received_.starts.data(), item, communicator_, &request_);
    MPI_Type_free(&item);  // It lasts as long as the request.
    return Wait(code, items * parcel.item_bytes);
  }

  absl::Status AllReduce(const Numbers& numbers) override {
    MOE_RETURN_IF_ERROR(CheckThreadLevel());
    MPI_Datatype type = MPI_INT64_T;
    if (numbers.type == Numbers::kFloat) type = MPI_FLOAT;
    if (numbers.type == Numbers::kDouble) type = MPI_DOUBLE;
    for (int64_t done = 0; done < numbers.count; done += kMostItems) {
      const Numbers before = {numbers.data, done, numbers.type};
      MOE_RETURN_IF_ERROR(Wait(
          MPI_Iallreduce(
              MPI_IN_PLACE, static_cast<char*>(numbers.data) + before.bytes(),
              static_cast<int>(std::min(numbers.count - done, kMostItems)),
              type, MPI_SUM, communicator_, &request_),
          numbers.bytes()));
    }
    return absl::OkStatus();
  }

 private:
  // For the request that a call which returned `code` has started. MPI's own
  // waiting has no time limit, and keeps a core busy. Data move only while both
  // ends poll, so this polls for as long as `bytes` may take, and then naps.
  absl::Status Wait(int code, int64_t bytes) {
    constexpr double kSlowBytesPerSecond = 1e9;
    constexpr Seconds kLongestNap(1e-3);
    constexpr double kNapShare = 0.03;  // Of the wait so far.
    const Seconds polling(1e-3 +
                          static_cast<double>(bytes) / kSlowBytesPerSecond);
    const auto start = std::chrono::steady_clock::now();
    stuck_ = true;
    for (int done = 0; code == MPI_SUCCESS;) {
      code = MPI_Test(&request_, &done, MPI_STATUS_IGNORE);
      if (done != 0) break;
      const Seconds waited = std::chrono::steady_clock::now() - start;
      if (waited > time_limit_) {
        return absl::DeadlineExceededError(absl::StrCat(
            "another rank did not answer within ", time_limit_.count(), " s"));
      }
      if (waited < polling) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::min(waited * kNapShare, kLongestNap));
      }
    }
    stuck_ = code != MPI_SUCCESS;
    return StatusOf(code);
  }

  Seconds time_limit_;
  MPI_Comm communicator_ = MPI_COMM_NULL;
  MPI_Request request_ = MPI_REQUEST_NULL;
  bool stuck_ = false;
  int rank_ = 0;
  int ranks_ = 0;
  Blocks sent_;
  Blocks received_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> NewMpiTransport(
    MPI_Comm communicator, std::chrono::duration<double> time_limit) {
  auto transport = std::make_unique<MpiTransport>(time_limit);
  MOE_RETURN_IF_ERROR(transport->Join(communicator));
  return transport;
}

}  // namespace moe
