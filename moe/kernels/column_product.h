// A product with a plain matrix whose lines run across the reduction axis. Each
// block is copied into a panel as it is used.

#ifndef MOE_KERNELS_COLUMN_PRODUCT_H_
#define MOE_KERNELS_COLUMN_PRODUCT_H_

#include <cstddef>
#include <cstdint>

#include "moe/kernels/plain_matrix.h"
#include "moe/kernels/product.h"

namespace moe {

class ColumnProduct final : public Product {
 public:
  ColumnProduct(const PlainMatrix& matrix, const PlainOutputs& outputs,
                const Tiles& tiles);

  int64_t panels_in_run() const override;

  void Run(const ProductJob& job, Workspace& workspace,
           const TileSink& sink) const override;

 private:
  // Some lines of some panels.
  struct Patch {
    const std::byte* matrix;
    int64_t first_panel;
    int64_t panels;
    int64_t first_line;
    int64_t lines;
  };

  // Multiplies a patch by each of `product`'s rows, and prefetches the next.
  void RunPatch(const Patch& patch, const Patch& next, BlockProduct product,
                int64_t first_row, Workspace& workspace,
                const TileSink& sink) const;
  // Stores one panel of a patch in `workspace.block`. Returns the steps.
  int64_t Load(const Patch& patch, int64_t panel, Workspace& workspace) const;

  PlainMatrix matrix_;
  // Alternating gates and ups are taken as they lie, and their sums sorted.
  PlainOutputs outputs_;
  bool interleaved_;
  Tiles tiles_;
};

}  // namespace moe

#endif  // MOE_KERNELS_COLUMN_PRODUCT_H_
