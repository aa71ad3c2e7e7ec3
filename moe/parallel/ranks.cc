#include "moe/parallel/ranks.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "moe/base/random.h"
#include "moe/base/status.h"

namespace moe {
namespace {

// The words that a rank says to each other at a meeting.
constexpr int64_t kPurpose = 0;
constexpr int64_t kStatusCode = 1;
constexpr int64_t kNote = 2;
constexpr int64_t kWords = kNote + std::tuple_size_v<Ranks::Note>;

// Marks an error that every rank has.
constexpr std::string_view kShared = "moekit/shared";

int64_t HashOf(Purpose purpose) {
  return static_cast<int64_t>(
      RandomKey(purpose.detail).Split(purpose.name).Bits(0));
}

absl::Status Shared(absl::Status status) {
  status.SetPayload(kShared, {});
  return status;
}

// The first rank whose text is not that of rank 0, or the number of ranks.
int64_t FirstToDiffer(const std::vector<std::string>& texts) {
  return std::ranges::find_if(
             texts, [&](const std::string& text) { return text != texts[0]; }) -
         texts.begin();
}

}  // namespace

Ranks::Ranks(std::unique_ptr<Transport> transport)
    : transport_(std::move(transport)),
      said_(size() * kWords),
      heard_(said_.size()) {}

absl::Status Ranks::Checked(const absl::Status& status) {
  if (!status.ok()) broken_ = Within(absl::StrCat("rank ", rank()), status);
  return broken_;
}

absl::Status Ranks::Convene(Purpose purpose, const absl::Status& own,
                            std::span<Note> notes) {
  MOE_RETURN_IF_ERROR(broken_);
  ++meetings_;
  last_meeting_failed_ = true;
  const int64_t hash = HashOf(purpose);
  for (int r = 0; r < size(); ++r) {
    said_[r * kWords + kPurpose] = hash;
    said_[r * kWords + kStatusCode] = own.raw_code();
    std::ranges::copy(notes.empty() ? Note() : notes[r],
                      &said_[r * kWords + kNote]);
  }
  MOE_RETURN_IF_ERROR(
      Checked(Within(purpose.name, transport_->ExchangeCounts(said_, heard_))));
  for (int r = 0; r < size(); ++r) {
    if (heard_[r * kWords + kPurpose] != hash ||
        heard_[r * kWords + kStatusCode] != 0) {
      return Explain(purpose, own);
    }
  }
  last_meeting_failed_ = false;
  for (size_t r = 0; r < notes.size(); ++r)
    std::copy_n(&heard_[r * kWords + kNote], notes[r].size(), notes[r].begin());
  return absl::OkStatus();
}

bool Ranks::AllCameFor(Purpose purpose) const {
  for (int r = 0; r < size(); ++r) {
    if (heard_[r * kWords + kPurpose] != HashOf(purpose)) return false;
  }
  return true;
}

absl::Status Ranks::Explain(Purpose purpose, const absl::Status& own) {
  const std::string here =
      purpose.detail == 0
          ? std::string(purpose.name)
          : absl::StrCat(purpose.name, " (", purpose.detail, ")");
  MOE_ASSIGN_OR_RETURN(const std::vector<std::string> texts,
                       AllTexts(own.ok() ? here : own.message()));
  const int64_t other = FirstToDiffer(texts);
  if (other == size() && !own.ok()) return Shared(own);
  for (int r = 0; r < size(); ++r) {
    if (const int64_t code = heard_[r * kWords + kStatusCode]; code != 0) {
      return Shared({static_cast<absl::StatusCode>(code),
                     absl::StrCat("rank ", r, ": ", texts[r])});
    }
  }
  return Shared(absl::FailedPreconditionError(
      absl::StrCat("the ranks are out of step: rank 0 is at ", texts[0],
                   ", but rank ", other, " is at ", texts[other])));
}

absl::StatusOr<std::vector<std::string>> Ranks::AllTexts(
    std::string_view text) {
  const std::vector<int64_t> own_length(size(), std::ssize(text));
  std::vector<int64_t> lengths(size());
  MOE_RETURN_IF_ERROR(Checked(transport_->ExchangeCounts(own_length, lengths)));
  std::string copies;
  for (int r = 0; r < size(); ++r) copies += text;
  std::string all(std::reduce(lengths.begin(), lengths.end()), ' ');
  MOE_RETURN_IF_ERROR(Checked(transport_->AllToAll(
      {copies.data(), own_length, all.data(), lengths, 1})));
  std::vector<std::string> texts;
  for (int64_t start = 0; const int64_t length : lengths) {
    texts.push_back(all.substr(start, length));
    start += length;
  }
  return texts;
}

absl::Status Ranks::Meet(Purpose purpose, std::span<Note> notes) {
  return Convene(purpose, absl::OkStatus(), notes);
}

absl::Status Ranks::Exchange(Purpose purpose, const Parcel& parcel) {
  MOE_RETURN_IF_ERROR(Meet(purpose));
  const std::span<const int64_t> counts = parcel.sent_counts;
  bytes_sent_ += (std::reduce(counts.begin(), counts.end()) - counts[rank()]) *
                 parcel.item_bytes;
  return Checked(Within(purpose.name, transport_->AllToAll(parcel)));
}

absl::Status Ranks::Sum(Purpose purpose, const Numbers& numbers) {
  MOE_RETURN_IF_ERROR(Meet(purpose));
  return Checked(Within(purpose.name, transport_->AllReduce(numbers)));
}

absl::Status Ranks::Sum(std::string_view name, std::span<float> values) {
  const int64_t count = std::ssize(values);
  return Sum({name, count}, {values.data(), count, Numbers::kFloat});
}

absl::Status Ranks::Sum(std::string_view name, std::span<double> values) {
  const int64_t count = std::ssize(values);
  return Sum({name, count}, {values.data(), count, Numbers::kDouble});
}

absl::Status Ranks::Sum(std::string_view name, std::span<int64_t> values) {
  const int64_t count = std::ssize(values);
  return Sum({name, count}, {values.data(), count, Numbers::kInt64});
}

absl::StatusOr<std::vector<std::string>> Ranks::Collect(Purpose purpose,
                                                        std::string_view text) {
  MOE_RETURN_IF_ERROR(Meet(purpose));
  return AllTexts(text);
}

absl::Status Ranks::CheckSame(std::string_view what, std::string_view value) {
  MOE_ASSIGN_OR_RETURN(const std::vector<std::string> values,
                       Collect({what}, value));
  const int64_t other = FirstToDiffer(values);
  if (other == size()) return absl::OkStatus();
  return Shared(Invalid("the ranks differ in ", what, ": rank 0 has ",
                        values[0], ", but rank ", other, " has ",
                        values[other]));
}

absl::Status Ranks::Report(const absl::Status& status) {
  if (status.ok() || status.GetPayload(kShared)) return status;
  return Convene({"reporting an error"}, status, {});
}

absl::Status Ranks::Finish(const absl::Status& status) {
  constexpr Purpose kEnd = {"the end"};
  // This rank may have added to the error that it was given.
  absl::Status first = last_meeting_failed_ ? status : absl::OkStatus();
  first.Update(Convene(kEnd, status, {}));
  // A rank that was elsewhere has got an error, which brings it here.
  while (broken_.ok() && !AllCameFor(kEnd))
    first.Update(Convene(kEnd, first, {}));
  return first;
}

absl::Status SumOverRanks(Ranks* ranks, std::string_view name,
                          std::span<double> values) {
  return ranks == nullptr ? absl::OkStatus() : ranks->Sum(name, values);
}

absl::StatusOr<bool> OnAnyRank(Ranks* ranks, std::string_view name,
                               bool value) {
  double count = value ? 1 : 0;
  MOE_RETURN_IF_ERROR(SumOverRanks(ranks, name, {&count, 1}));
  return count > 0;
}

}  // namespace moe
