// Routing by token id (Roller et al., "Hash Layers For Large Sparse Models").
// As in DeepSeek-V4, only the choice is fixed: the weights come from scores.

#include <cmath>
#include <cstdint>
#include <numeric>
#include <span>
#include <utility>

#include "moe/base/random.h"
#include "moe/base/status.h"
#include "moe/plugin/router.h"

namespace moe {
namespace {

class Hash final : public SelectingRouter {
 public:
  explicit Hash(Setup& setup)
      : key_(setup.options.Int("hash_seed", 0, "picks the hash", {.min = 0})) {
    ReadScore(setup.options);
    traits_.needs_token_ids = true;
    const int64_t vocabulary = setup.options.Int(
        "vocab_size", 0, "rows of the table router.table; 0 for no table",
        {0, kLargestVocabulary});
    if (vocabulary > 0) {
      table_ = setup.AddBuffer("table", {vocabulary, setup.top_k}, kUnset);
    }
  }

  absl::Status Select(Context& context, const RouterInput& input,
                      Selection& selection) const override {
    const std::span<int32_t> deck =
        context.scratch().Allocate<int32_t>(input.experts());
    for (int64_t token = 0; token < input.tokens(); ++token) {
      const int32_t id = input.token_ids[token];
      MOE_ASSIGN_OR_RETURN(const bool found, LookUp(id, input, deck));
      if (!found) Deal(id, input.top_k, deck);
      for (const int32_t expert : deck.first(input.top_k)) {
        selection.Add(token, expert);
      }
    }
    return absl::OkStatus();
  }

 private:
  static constexpr int64_t kLargestVocabulary = 1 << 24;
  static constexpr float kUnset = -1;

  // Returns whether the table has set a row for `id`.
  absl::StatusOr<bool> LookUp(int32_t id, const RouterInput& input,
                              std::span<int32_t> experts) const {
    if (table_ == nullptr) return false;
    const ParameterSpec& spec = table_->spec();
    if (id < 0 || id >= spec.rows()) {
      return Invalid("a token has the id ", id, ", but router.vocab_size is ",
                     spec.rows());
    }
    const std::span<const float> row =
        table_->values().subspan(id * spec.cols(), spec.cols());
    if (row.front() == kUnset) return false;
    if (input.top_k > spec.cols()) {
      return Invalid("top_k is ", input.top_k, ", but router.table has only ",
                     spec.cols(), " experts for a token");
    }
    for (int64_t k = 0; k < input.top_k; ++k) {
      if (!(row[k] >= 0 && row[k] < input.experts()) ||
          row[k] != std::floor(row[k])) {
        return Invalid("row ", id, " of router.table holds ", row[k],
                       ", but the experts are 0 to ", input.experts() - 1);
      }
      experts[k] = static_cast<int32_t>(row[k]);
    }
    return true;
  }

  // The start of a shuffle, so that a smaller K takes a prefix of a larger.
  void Deal(int32_t id, int64_t count, std::span<int32_t> deck) const {
    const RandomKey key = key_.Split(static_cast<uint32_t>(id));
    std::iota(deck.begin(), deck.end(), 0);
    for (int64_t k = 0; k < count; ++k) {
      std::swap(deck[k], deck[k + key.Bits(k) % (deck.size() - k)]);
    }
  }

  RandomKey key_;
  const HostParameter* table_ = nullptr;
};

MOE_REGISTER_ROUTER(Hash, "hash",
                    "experts by token id, from a hash or from a table");

}  // namespace
}  // namespace moe
