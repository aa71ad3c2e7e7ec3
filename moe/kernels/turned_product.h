// x . W for packed weights, where x has its columns in the order of the panels.
// Each block is decoded and transposed as it is used, so there is no second
// copy of W. A scale then varies along the reduction axis, so it is applied as
// the weights decode, and they are multiplied as floats.

#ifndef MOE_KERNELS_TURNED_PRODUCT_H_
#define MOE_KERNELS_TURNED_PRODUCT_H_

#include <cstddef>
#include <cstdint>

#include "moe/kernels/panels.h"
#include "moe/kernels/product.h"

namespace moe {

class TurnedProduct final : public Product {
 public:
  // `tiles` are from FloatTilesFor, and x has `rows` columns.
  TurnedProduct(const Panels& panels, const Tiles& tiles, int64_t rows);

  bool rotates_outputs() const override { return panels_.format().rotated(); }

  void Run(const ProductJob& job, Workspace& workspace,
           const TileSink& sink) const override;

 private:
  // Stores 64 columns of a stored panel at `out`, transposed. Returns the
  // steps.
  int64_t TurnSquare(const uint32_t* stored_panel, int64_t first_col,
                     Workspace& workspace, uint32_t* out) const;
  // Stores columns of a stored panel in `lines`, a row for each.
  void Expand(const uint32_t* stored_panel, int64_t first_col, int64_t end_col,
              Tensor lines) const;
  // Where the words of a stored row that are first needed for `col` begin.
  int64_t FirstWordFor(int64_t col) const;
  // Has `product` prefetch `rows` stored rows from `row`, for a panel of
  // outputs.
  void PlanPrefetch(const std::byte* matrix, int64_t panel, int64_t row,
                    int64_t rows, BlockProduct& product) const;

  Panels panels_;
  Tiles tiles_;
  int64_t depth_;  // The length of the reduction, padded.
};

}  // namespace moe

#endif  // MOE_KERNELS_TURNED_PRODUCT_H_
