#include "moe/dispatch/dispatch_plan.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <numeric>
#include <span>

#include "moe/base/status.h"

namespace moe {
namespace {

struct Assignment {
  int32_t expert;  // Among those that the receiver holds.
  int32_t row;     // Among those that the sender sends it.
  float weight;
};

// The words of a note.
enum Word : uint8_t {
  kRows,
  kAssignments,
  kType,
  kForwardId,
  kInputGradient,
  kWeightGradient
};

absl::Status CheckIndexable(int64_t assignments) {
  if (assignments <= std::numeric_limits<int32_t>::max())
    return absl::OkStatus();
  return Invalid("a rank cannot exchange ", assignments,
                 " assignments in one pass");
}

// Writes the assignments, the counts in `notes`, and the part of `dispatch` for
// this rank's tokens.
void PlanSends(const Placement& placement, const Plan& plan,
               int64_t token_count, std::span<Assignment> assignments,
               std::span<Ranks::Note> notes, DispatchPlan& dispatch,
               Arena& arena) {
  constexpr int32_t kStays = -1;
  const auto tokens = arena.Allocate<int32_t>(plan.rows());
  const auto assignment_of_row = arena.Allocate<int32_t>(plan.rows());
  const auto row_of_token = arena.Allocate<int32_t>(token_count);
  int32_t rows = 0;
  int32_t sent = 0;
  for (int rank = 0; rank < std::ssize(notes); ++rank) {
    const std::span<const int32_t> experts = placement.ExpertsOf(rank);
    std::ranges::fill(row_of_token, kStays);
    for (const int32_t expert : experts) {
      for (int64_t r = plan.offsets[expert]; r < plan.offsets[expert + 1]; ++r)
        row_of_token[plan.tokens[r]] = 0;
    }
    Ranks::Note& note = notes[rank];
    for (int32_t token = 0; token < token_count; ++token) {
      if (row_of_token[token] == kStays) continue;
      row_of_token[token] = static_cast<int32_t>(note[kRows]++);
      tokens[rows++] = token;
    }
    for (int32_t i = 0; i < std::ssize(experts); ++i) {
      const int32_t expert = experts[i];
      for (int64_t r = plan.offsets[expert]; r < plan.offsets[expert + 1];
           ++r) {
        assignment_of_row[r] = sent;
        assignments[sent++] = {i, row_of_token[plan.tokens[r]], plan.Weight(r)};
        ++note[kAssignments];
      }
    }
  }
  dispatch.token_of_sent_row = tokens.first(rows);
  dispatch.assignment_of_plan_row = assignment_of_row;
}

std::span<const int64_t> Column(std::span<const Ranks::Note> notes, Word word,
                                Arena& arena) {
  const auto column = arena.Allocate<int64_t>(std::ssize(notes));
  for (size_t r = 0; r < notes.size(); ++r) column[r] = notes[r][word];
  return column;
}

absl::Status MergeOptions(std::span<const Ranks::Note> notes,
                          PassOptions& options) {
  for (size_t r = 0; r < notes.size(); ++r) {
    if (notes[r][kType] != notes[0][kType]) {
      return Invalid("ranks 0 and ", r,
                     " must both pass f32 rows, or both bf16");
    }
    if (notes[r][kForwardId] != notes[0][kForwardId]) {
      return absl::FailedPreconditionError(absl::StrCat(
          "ranks 0 and ", r, " go backward through different passes"));
    }
    options.input_gradient |= notes[r][kInputGradient] != 0;
    options.weight_gradient |= notes[r][kWeightGradient] != 0;
  }
  return absl::OkStatus();
}

// Writes the part of `dispatch` for this rank's experts.
void PlanReceives(std::span<const Assignment> assignments, int64_t expert_count,
                  DispatchPlan& dispatch, Arena& arena) {
  // As a routing in which each assignment is a token.
  const int64_t count = std::ssize(assignments);
  const auto offsets = arena.Allocate<int64_t>(count + 1);
  const auto experts = arena.Allocate<int32_t>(count);
  const auto weights = arena.Allocate<float>(count);
  const auto received_rows = arena.Allocate<int32_t>(count);
  std::iota(offsets.begin(), offsets.end(), 0);
  int64_t i = 0;
  int64_t first_row = 0;
  for (size_t rank = 0; rank < dispatch.rows.received.size(); ++rank) {
    for (const int64_t end = i + dispatch.assignments.received[rank]; i < end;
         ++i) {
      experts[i] = assignments[i].expert;
      weights[i] = assignments[i].weight;
      received_rows[i] = static_cast<int32_t>(first_row + assignments[i].row);
    }
    first_row += dispatch.rows.received[rank];
  }
  const Plan sorted =
      Plan::FromRouting({offsets, experts, weights}, expert_count, arena);
  const auto tokens = arena.Allocate<int32_t>(count);
  const auto own_rows = arena.Allocate<int32_t>(count);
  for (int32_t row = 0; row < count; ++row) {
    tokens[row] = received_rows[sorted.tokens[row]];
    own_rows[sorted.tokens[row]] = row;
  }
  dispatch.plan = {sorted.offsets, tokens, sorted.weights};
  dispatch.assignment_of_own_row = sorted.tokens;
  dispatch.own_row_of_assignment = own_rows;
  dispatch.received_row_of_assignment = received_rows;
}

}  // namespace

int64_t SplitSizes::total_received() const {
  return std::reduce(received.begin(), received.end());
}

absl::StatusOr<DispatchPlan> DispatchPlan::Agree(const Partition& partition,
                                                 const Plan& plan,
                                                 int64_t token_count,
                                                 PassOptions options,
                                                 Arena& arena) {
  MOE_RETURN_IF_ERROR(CheckIndexable(plan.rows()));
  Ranks& ranks = partition.ranks();
  DispatchPlan dispatch{options, ranks.meetings()};
  const auto sent = arena.Allocate<Assignment>(plan.rows());
  const auto notes = arena.Allocate<Ranks::Note>(ranks.size());
  std::ranges::fill(
      notes,
      Ranks::Note{0, 0, static_cast<int64_t>(options.type), options.forward_id,
                  options.input_gradient, options.weight_gradient});
  PlanSends(partition.placement, plan, token_count, sent, notes, dispatch,
            arena);
  dispatch.rows.sent = Column(notes, kRows, arena);
  dispatch.assignments.sent = Column(notes, kAssignments, arena);

  const Purpose purpose = {options.forward_id == 0 ? "a layer's forward pass"
                                                   : "a layer's backward pass",
                           partition.id};
  MOE_RETURN_IF_ERROR(ranks.Meet(purpose, notes));
  MOE_RETURN_IF_ERROR(MergeOptions(notes, dispatch.options));
  dispatch.rows.received = Column(notes, kRows, arena);
  dispatch.assignments.received = Column(notes, kAssignments, arena);
  MOE_RETURN_IF_ERROR(CheckIndexable(dispatch.assignments.total_received()));

  const auto received =
      arena.Allocate<Assignment>(dispatch.assignments.total_received());
  MOE_RETURN_IF_ERROR(
      ranks.Exchange({"sending assignments"},
                     {sent.data(), dispatch.assignments.sent, received.data(),
                      dispatch.assignments.received, sizeof(Assignment)}));
  PlanReceives(received, std::ssize(partition.held()), dispatch, arena);
  return dispatch;
}

}  // namespace moe
