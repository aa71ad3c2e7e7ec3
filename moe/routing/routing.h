// Which experts each token goes to, and with what weight. Rows are ragged: a
// token may have any number of experts, or none.

#ifndef MOE_ROUTING_ROUTING_H_
#define MOE_ROUTING_ROUTING_H_

#include <cstdint>
#include <ranges>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/base/arena.h"

namespace moe {

// A view. A token's experts are in the order in which the router chose them.
struct Routing {
  int64_t tokens() const {
    return offsets.empty() ? 0 : std::ssize(offsets) - 1;
  }
  int64_t assignments() const { return std::ssize(experts); }

  // The token's indices into `experts` and `weights`.
  auto AssignmentsOf(int64_t token) const {
    return std::views::iota(offsets[token], offsets[token + 1]);
  }
  // The token's part of an array with a value for each assignment.
  template <typename T>
  std::span<T> RowOf(std::span<T> values, int64_t token) const {
    return values.subspan(offsets[token], offsets[token + 1] - offsets[token]);
  }
  std::span<const int32_t> ExpertsOf(int64_t token) const {
    return RowOf(experts, token);
  }
  std::span<const float> WeightsOf(int64_t token) const {
    return RowOf(weights, token);
  }

  // 0 if the token does not go to the expert.
  float WeightOf(int64_t token, int32_t expert) const;
  // In rising order.
  std::vector<int64_t> TokensOf(int32_t expert) const;
  // How many tokens each of `expert_count` experts gets.
  std::vector<int64_t> Load(int64_t expert_count) const;

  // Checks the offsets, and that a token's experts are in range and distinct.
  // It does not look at the weights.
  absl::Status Check(int64_t token_count, int64_t expert_count,
                     Arena& scratch) const;

  std::span<const int64_t> offsets;  // [T + 1]
  std::span<const int32_t> experts;  // [N]
  std::span<const float> weights;    // [N]
};

// A view of a routing as [T, slots] arrays, in main memory or in a device's.
// Everything that takes such arrays reads them by these rules:
//
// - A slot whose id is not that of an expert, such as -1, is unused, whatever
//   its weight.
// - Every other slot is an assignment, so an expert that a token names twice
//   gets both weights.
struct SlotRouting {
  static constexpr bool IsUsed(int32_t id, int64_t expert_count) {
    return id >= 0 && id < expert_count;
  }

  int64_t tokens() const {
    return slots == 0 ? 0 : std::ssize(experts) / slots;
  }

  // The used slots, from main memory. Without weights, they are 0.
  Routing ToRouting(int64_t expert_count, Arena& arena) const;

  int64_t slots = 0;
  std::span<const int32_t> experts;
  std::span<const float> weights;
};

// A routing that owns its memory, such as a recording.
struct OwnedRouting {
  OwnedRouting() = default;
  explicit OwnedRouting(const Routing& routing);

  // From [T, width] arrays, read as a SlotRouting of any number of experts. A
  // replay needs no weights, and without any they are 0.
  static absl::StatusOr<OwnedRouting> FromTopK(
      int64_t width, std::span<const int32_t> ids,
      std::span<const float> weights = {});

  // NOLINTNEXTLINE(google-explicit-constructor): like string to string_view.
  operator Routing() const { return {offsets, experts, weights}; }

  std::vector<int64_t> offsets = {0};
  std::vector<int32_t> experts;
  std::vector<float> weights;
};

// A routing as [T, width] arrays, each row by falling weight, then padded with
// -1 and 0.
struct TopKTable {
  // The width is that of the longest row, or `least_width` if that is more.
  TopKTable(const Routing& routing, int64_t least_width);

  int64_t width;
  std::vector<int32_t> ids;
  std::vector<float> weights;
};

}  // namespace moe

#endif  // MOE_ROUTING_ROUTING_H_
