// How many tokens each expert has been given in training. The counts are
// 64-bit integers, and a layer never touches them: its caller records each
// forward pass once, and so leaves a recomputed pass out.

#ifndef MOE_TRAINING_LOAD_STATISTICS_H_
#define MOE_TRAINING_LOAD_STATISTICS_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/layer/cache.h"
#include "moe/layer/layer.h"
#include "moe/routing/routing.h"

namespace moe {

struct Load {
  explicit Load(int64_t experts = 0) : counts(experts) {}
  // The load of the pass that filled `cache`, without its padding.
  Load(int64_t experts, const Cache& cache);

  // The counts, the tokens and the observed sums in one array, and back.
  std::vector<int64_t> Flat() const;
  static Load FromFlat(int64_t experts, std::span<const int64_t> flat);

  // The same for all the ranks of `layer`, which call it together.
  static absl::StatusOr<Load> OfAllRanks(const MoELayer& layer,
                                         const Cache& cache);

  // `other` has as many experts.
  Load& operator+=(const Load& other);
  bool operator==(const Load&) const = default;

  int64_t assignments() const;
  // The largest count over the mean count: 1 is even, as is no load at all.
  double Ratio() const;
  // Each expert's part of the assignments; all 0 if there are none.
  std::vector<double> Shares() const;
  // The number of experts with no token.
  int64_t IdleExperts() const;

  std::vector<int64_t> counts;  // [E]
  int64_t tokens = 0;
  std::vector<int64_t> observed;  // As Cache::observed. May be empty.
};

// Adds Load::OfAllRanks to `counts`, on either side, in the order of
// Load::Flat. The observed sums may be left off. If a layer on a device has no
// ranks, and both its routing and `counts` are there, it does not wait, and a
// graph can capture it.
absl::Status AddLoad(Context& context, const MoELayer& layer,
                     const Cache& cache, std::span<int64_t> counts);

class LoadStatistics {
 public:
  explicit LoadStatistics(int64_t experts)
      : window_(experts), lifetime_(experts) {}
  // From saved counts, for the same number of experts.
  LoadStatistics(Load window, Load lifetime);

  // Adds the pass that filled `cache`, if it ran in Mode::kTraining. On ranks,
  // Add its Load::OfAllRanks instead.
  void Record(const Cache& cache);
  // Adds counts from elsewhere, such as another process.
  void Add(const Load& load);

  // Once a step: lets the router update its selection bias from the window,
  // then starts a new window. Returns the old window's Ratio(). A window with
  // no tokens changes nothing.
  absl::StatusOr<double> UpdateRouter(MoELayer& layer);

  // Since the last update.
  const Load& window() const { return window_; }
  const Load& lifetime() const { return lifetime_; }

  // Neither touches the other, or the bias.
  void ResetWindow() { window_ = Load(experts()); }
  void ResetLifetime() { lifetime_ = Load(experts()); }

 private:
  int64_t experts() const { return std::ssize(window_.counts); }

  Load window_;
  Load lifetime_;
};

}  // namespace moe

#endif  // MOE_TRAINING_LOAD_STATISTICS_H_
