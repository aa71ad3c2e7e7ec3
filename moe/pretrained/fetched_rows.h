// Some rows of a stored matrix, in scratch memory, with each publisher's way of
// packing undone. Row i is the i-th of those that were asked for.

#ifndef MOE_PRETRAINED_FETCHED_ROWS_H_
#define MOE_PRETRAINED_FETCHED_ROWS_H_

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "moe/base/arena.h"
#include "moe/pretrained/grid.h"
#include "moe/pretrained/matrix.h"

namespace moe::pretrained {

class FetchedRows {
 public:
  FetchedRows(const Matrix& matrix, Rows rows, GridCache& cache, Arena& scratch)
      : matrix_(matrix), rows_(rows), cache_(cache), scratch_(scratch) {}

  // Comes before any other call.
  absl::Status Fetch();

  // Floats, or codes as Packing::kInOrder has them.
  const uint8_t* Elements(int64_t i) const { return elements_ + i * stride_; }
  void Values(int64_t i, std::span<float> values) const;

  // One for each tile of the row.
  const float* Scales(int64_t i) const { return scales_ + FirstTile(i); }
  uint32_t ZeroPoint(int64_t i, int64_t tile) const;
  float Offset(int64_t i, int64_t tile) const {
    return offsets_[FirstTile(i) + tile];
  }

  // As in NVFP4: the scales are E4M3 bytes, and whole_scale() multiplies all.
  bool has_two_levels() const {
    return matrix_.encoding == Encoding::kE2M1 &&
           matrix_.scales.tensor.type == ElementType::kF8E4M3;
  }
  const uint8_t* ScaleBytes(int64_t i) const {
    return scale_bytes_ + FirstTile(i);
  }
  float whole_scale() const { return whole_scale_; }

 private:
  absl::StatusOr<uint8_t*> Bytes(const Grid& grid, Rows rows) const;
  float* Floats(const Grid& grid, const uint8_t* bytes) const;
  absl::Status FetchElements();
  absl::Status FetchAwqElements();
  absl::Status FetchScales();
  absl::Status FetchGroups();

  // The rows of a grid that has one for every `height` of ours.
  Rows Covering(int64_t height) const;
  int64_t FirstTile(int64_t i) const;
  uint32_t Code(int64_t i, int64_t col) const;

  const Matrix& matrix_;
  Rows rows_;
  GridCache& cache_;
  Arena& scratch_;
  const uint8_t* elements_ = nullptr;
  int64_t stride_ = 0;
  const uint8_t* scale_bytes_ = nullptr;
  const float* scales_ = nullptr;
  const float* offsets_ = nullptr;
  const uint32_t* zero_points_ = nullptr;
  const int32_t* groups_ = nullptr;
  float whole_scale_ = 1;
};

}  // namespace moe::pretrained

#endif  // MOE_PRETRAINED_FETCHED_ROWS_H_
