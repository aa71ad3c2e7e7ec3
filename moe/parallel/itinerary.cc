#include "moe/parallel/itinerary.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <numeric>
#include <span>

#include "moe/base/status.h"

namespace moe {
namespace {

struct Ticket {
  int32_t expert;  // Among those that the receiver holds.
  int32_t row;     // Among those that the sender sends it.
  float weight;
};

// The words of a note.
enum Word : uint8_t {
  kRows,
  kTickets,
  kType,
  kFollows,
  kInputGradient,
  kWeightGradient
};

absl::Status CheckIndexable(int64_t assignments) {
  if (assignments <= std::numeric_limits<int32_t>::max())
    return absl::OkStatus();
  return Invalid("a rank cannot exchange ", assignments,
                 " assignments in one pass");
}

// Writes the tickets, the counts in `notes`, and the itinerary's part for this
// rank's tokens.
void Address(const Placement& placement, const Plan& plan, int64_t token_count,
             std::span<Ticket> tickets, std::span<Ranks::Note> notes,
             Itinerary& itinerary, Arena& arena) {
  constexpr int32_t kStays = -1;
  const auto tokens = arena.Allocate<int32_t>(plan.rows());
  const auto ticket_of_row = arena.Allocate<int32_t>(plan.rows());
  const auto row_of_token = arena.Allocate<int32_t>(token_count);
  int32_t rows = 0;
  int32_t issued = 0;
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
        ticket_of_row[r] = issued;
        tickets[issued++] = {i, row_of_token[plan.tokens[r]], plan.Weight(r)};
        ++note[kTickets];
      }
    }
  }
  itinerary.token_of_sent_row = tokens.first(rows);
  itinerary.ticket_of_plan_row = ticket_of_row;
}

std::span<const int64_t> Column(std::span<const Ranks::Note> notes, Word word,
                                Arena& arena) {
  const auto column = arena.Allocate<int64_t>(std::ssize(notes));
  for (size_t r = 0; r < notes.size(); ++r) column[r] = notes[r][word];
  return column;
}

absl::Status Settle(std::span<const Ranks::Note> notes, Terms& terms) {
  for (size_t r = 0; r < notes.size(); ++r) {
    if (notes[r][kType] != notes[0][kType]) {
      return Invalid("ranks 0 and ", r,
                     " must both pass f32 rows, or both bf16");
    }
    if (notes[r][kFollows] != notes[0][kFollows]) {
      return absl::FailedPreconditionError(absl::StrCat(
          "ranks 0 and ", r, " go backward through different passes"));
    }
    terms.input_gradient |= notes[r][kInputGradient] != 0;
    terms.weight_gradient |= notes[r][kWeightGradient] != 0;
  }
  return absl::OkStatus();
}

// Writes the itinerary's part for this rank's experts.
void Seat(std::span<const Ticket> tickets, int64_t expert_count,
          Itinerary& itinerary, Arena& arena) {
  // As a routing in which each ticket is a token.
  const int64_t count = std::ssize(tickets);
  const auto offsets = arena.Allocate<int64_t>(count + 1);
  const auto experts = arena.Allocate<int32_t>(count);
  const auto weights = arena.Allocate<float>(count);
  const auto received_rows = arena.Allocate<int32_t>(count);
  std::iota(offsets.begin(), offsets.end(), 0);
  int64_t i = 0;
  int64_t first_row = 0;
  for (size_t rank = 0; rank < itinerary.rows.received.size(); ++rank) {
    for (const int64_t end = i + itinerary.tickets.received[rank]; i < end;
         ++i) {
      experts[i] = tickets[i].expert;
      weights[i] = tickets[i].weight;
      received_rows[i] = static_cast<int32_t>(first_row + tickets[i].row);
    }
    first_row += itinerary.rows.received[rank];
  }
  const Plan sorted =
      Plan::FromRouting({offsets, experts, weights}, expert_count, arena);
  const auto tokens = arena.Allocate<int32_t>(count);
  const auto own_rows = arena.Allocate<int32_t>(count);
  for (int32_t row = 0; row < count; ++row) {
    tokens[row] = received_rows[sorted.tokens[row]];
    own_rows[sorted.tokens[row]] = row;
  }
  itinerary.plan = {sorted.offsets, tokens, sorted.weights};
  itinerary.ticket_of_own_row = sorted.tokens;
  itinerary.own_row_of_ticket = own_rows;
  itinerary.received_row_of_ticket = received_rows;
}

}  // namespace

int64_t Traffic::total_received() const {
  return std::reduce(received.begin(), received.end());
}

absl::StatusOr<Itinerary> Itinerary::Agree(const Partition& partition,
                                           const Plan& plan,
                                           int64_t token_count, Terms terms,
                                           Arena& arena) {
  MOE_RETURN_IF_ERROR(CheckIndexable(plan.rows()));
  Ranks& ranks = partition.ranks();
  Itinerary itinerary{terms, ranks.meetings()};
  const auto sent = arena.Allocate<Ticket>(plan.rows());
  const auto notes = arena.Allocate<Ranks::Note>(ranks.size());
  std::ranges::fill(
      notes, Ranks::Note{0, 0, static_cast<int64_t>(terms.type), terms.follows,
                         terms.input_gradient, terms.weight_gradient});
  Address(partition.placement, plan, token_count, sent, notes, itinerary,
          arena);
  itinerary.rows.sent = Column(notes, kRows, arena);
  itinerary.tickets.sent = Column(notes, kTickets, arena);

  const Purpose purpose = {
      terms.follows == 0 ? "a layer's forward pass" : "a layer's backward pass",
      partition.id};
  MOE_RETURN_IF_ERROR(ranks.Meet(purpose, notes));
  MOE_RETURN_IF_ERROR(Settle(notes, itinerary.terms));
  itinerary.rows.received = Column(notes, kRows, arena);
  itinerary.tickets.received = Column(notes, kTickets, arena);
  MOE_RETURN_IF_ERROR(CheckIndexable(itinerary.tickets.total_received()));

  const auto received =
      arena.Allocate<Ticket>(itinerary.tickets.total_received());
  MOE_RETURN_IF_ERROR(
      ranks.Exchange({"sending assignments"},
                     {sent.data(), itinerary.tickets.sent, received.data(),
                      itinerary.tickets.received, sizeof(Ticket)}));
  Seat(received, std::ssize(partition.held()), itinerary, arena);
  return itinerary;
}

}  // namespace moe
