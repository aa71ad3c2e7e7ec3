#include "transports/threads.h"

#include <algorithm>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <mutex>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "moe/base/status.h"

namespace moe {
namespace {

// Where ranks leave their parcels. The last to come delivers them all.
struct Table {
  ThreadTransportOptions options;
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<Parcel> parcels;
  size_t waiting = 0;
  int64_t rounds = 0;
  absl::Status failure;
};

template <typename T>
void AddAll(std::span<const Parcel> parcels, int64_t count) {
  T* total = static_cast<T*>(parcels[0].received);
  for (const Parcel& other : parcels.subspan(1)) {
    for (int64_t i = 0; i < count; ++i)
      total[i] += static_cast<const T*>(other.received)[i];
  }
  for (const Parcel& other : parcels.subspan(1))
    std::copy_n(total, count, static_cast<T*>(other.received));
}

class ThreadTransport final : public Transport {
 public:
  ThreadTransport(std::shared_ptr<Table> table, int rank)
      : table_(std::move(table)), rank_(rank) {}

  ~ThreadTransport() override {
    const std::lock_guard lock(table_->mutex);
    Fail(absl::UnavailableError(absl::StrCat("rank ", rank_, " is gone")));
  }

  int rank() const override { return rank_; }
  int ranks() const override {
    return static_cast<int>(table_->parcels.size());
  }
  bool takes_device_memory() const override {
    return table_->options.device != nullptr;
  }

  absl::Status ExchangeCounts(std::span<const int64_t> sent,
                              std::span<int64_t> received) override {
    const int64_t block = sent.size_bytes() / ranks();
    return Together({sent.data(), {}, received.data(), {}, block},
                    [&](std::span<const Parcel> parcels) {
                      for (int from = 0; from < ranks(); ++from) {
                        for (int to = 0; to < ranks(); ++to)
                          Copy(parcels[from], to, parcels[to], from, 1);
                      }
                    });
  }

  absl::Status AllToAll(const Parcel& parcel) override {
    const auto before = [](std::span<const int64_t> counts, int rank) {
      return std::reduce(counts.begin(), counts.begin() + rank);
    };
    return Together(parcel, [&](std::span<const Parcel> parcels) {
      for (int from = 0; from < ranks(); ++from) {
        const std::span<const int64_t> counts = parcels[from].sent_counts;
        for (int to = 0; to < ranks(); ++to) {
          Copy(parcels[from], before(counts, to), parcels[to],
               before(parcels[to].received_counts, from), counts[to]);
        }
      }
    });
  }

  absl::Status AllReduce(const Numbers& numbers) override {
    auto* add = AddAll<int64_t>;
    if (numbers.type == Numbers::kFloat) add = AddAll<float>;
    if (numbers.type == Numbers::kDouble) add = AddAll<double>;
    std::vector<std::byte> staged(numbers.on_device ? numbers.bytes() : 0);
    const auto transfer = [&](const void* from, void* to) {
      if (!staged.empty())
        table_->options.device->Transfer(from, to, numbers.bytes());
    };
    transfer(numbers.data, staged.data());
    MOE_RETURN_IF_ERROR(Together(
        {.received = staged.empty() ? numbers.data : staged.data()},
        [&](std::span<const Parcel> parcels) { add(parcels, numbers.count); }));
    transfer(staged.data(), numbers.data);
    return absl::OkStatus();
  }

 private:
  // In items.
  void Copy(const Parcel& from, int64_t first, const Parcel& to, int64_t place,
            int64_t count) const {
    if (count == 0) return;
    const int64_t size = from.item_bytes;
    const void* source = static_cast<const char*>(from.sent) + first * size;
    void* target = static_cast<char*>(to.received) + place * size;
    if (from.on_device || to.on_device) {
      table_->options.device->Transfer(source, target, count * size);
    } else {
      std::memcpy(target, source, count * size);
    }
  }

  void Fail(const absl::Status& status) {
    table_->failure.Update(status);
    table_->changed.notify_all();
  }

  absl::Status Together(
      const Parcel& parcel,
      absl::FunctionRef<void(std::span<const Parcel>)> deliver) {
    Table& table = *table_;
    std::unique_lock lock(table.mutex);
    MOE_RETURN_IF_ERROR(table.failure);
    table.parcels[rank_] = parcel;
    const int64_t round = table.rounds;
    if (++table.waiting == table.parcels.size()) {
      deliver(table.parcels);
      table.waiting = 0;
      ++table.rounds;
      table.changed.notify_all();
    }
    if (!table.changed.wait_for(lock, table.options.time_limit, [&] {
          return table.rounds > round || !table.failure.ok();
        })) {
      Fail(absl::DeadlineExceededError("another rank did not come in time"));
    }
    return table.rounds > round ? absl::OkStatus() : table.failure;
  }

  std::shared_ptr<Table> table_;
  int rank_;
};

}  // namespace

std::vector<std::unique_ptr<Transport>> ThreadTransports(
    int ranks, const ThreadTransportOptions& options) {
  const auto table = std::make_shared<Table>(options);
  table->parcels.resize(ranks);
  std::vector<std::unique_ptr<Transport>> transports;
  for (int rank = 0; rank < ranks; ++rank)
    transports.push_back(std::make_unique<ThreadTransport>(table, rank));
  return transports;
}

}  // namespace moe
