// Keeps a rotated format's rounding errors out of a matrix's small columns.
//
// Rotation gives every column the same error. A column whose weights are far
// smaller than the rest usually meets an input that is far larger, which would
// magnify that error. So each rotated weight is rounded with the errors so far
// in mind, such that in those columns they cancel. The other columns pay about
// half a per cent more error for each. The words need no new meaning, and each
// expert can guard other columns.

#ifndef FORMATS_COLUMN_GUARD_H_
#define FORMATS_COLUMN_GUARD_H_

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "moe/formats/format.h"

namespace moe {

class ColumnGuard {
 public:
  explicit ColumnGuard(const Band& band);

  bool active() const { return columns_ > 0; }

  // Calls round(index, wanted value), which returns the value that it stores,
  // for each of a row's rotated weights.
  template <typename RoundOne>
  void Round(std::span<const float> rotated, const RoundOne& round) const {
    std::array<float, kMostColumns> errors{};  // Of the guarded columns.
    for (int64_t turn = 0; turn < std::ssize(rotated); ++turn) {
      const int64_t i = IndexAt(turn, std::ssize(rotated));
      float wanted = rotated[i];
      for (int64_t j = 0; j < columns_; ++j)
        wanted -= gains_[i * columns_ + j] * errors[j];
      const float error = static_cast<float>(round(i, wanted)) - rotated[i];
      for (int64_t j = 0; j < columns_; ++j)
        errors[j] += error * reaches_[i * columns_ + j];
    }
  }

 private:
  static constexpr int64_t kMostColumns = 32;

  // Neighbouring weights reach many columns alike, so the last few could not
  // mend each on its own. The prime scatters them.
  static int64_t IndexAt(int64_t turn, int64_t count) {
    return turn * 331 % count;
  }

  int64_t columns_ = 0;
  // For each rotated weight and guarded column: how much of the weight's error
  // goes there, weighted, and how much of the column's error the weight undoes.
  std::vector<float> reaches_;
  std::vector<float> gains_;
};

}  // namespace moe

#endif  // FORMATS_COLUMN_GUARD_H_
