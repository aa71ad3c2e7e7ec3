// A product with a plain matrix whose lines run along the reduction axis. It
// reads them in place, in the order in which they lie.

#ifndef MOE_KERNELS_ROW_PRODUCT_H_
#define MOE_KERNELS_ROW_PRODUCT_H_

#include <cstddef>
#include <cstdint>

#include "moe/kernels/plain_matrix.h"
#include "moe/kernels/product.h"
#include "moe/kernels/row_tiles.h"

namespace moe {

class RowProduct final : public Product {
 public:
  // `tiles` say which instruction to use.
  RowProduct(const PlainMatrix& matrix, const PlainOutputs& outputs,
             const Tiles& tiles);

  void Run(const ProductJob& job, Workspace& workspace,
           const TileSink& sink) const override;

 private:
  class Walk;

  // Points `dots` at the weights that `walk` has reached.
  void Fetch(const Walk& walk, Workspace& workspace, RowDots& dots) const;

  PlainMatrix matrix_;
  PlainOutputs outputs_;
  RowTiles tiles_;
  int64_t block_depth_;
  bool in_place_;  // Whether the tiles can convert the weights themselves.
};

}  // namespace moe

#endif  // MOE_KERNELS_ROW_PRODUCT_H_
