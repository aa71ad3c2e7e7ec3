// x . W^T for packed weights: hands the kernel one block after another, and
// keeps memory busy with those that follow.

#ifndef MOE_KERNELS_PANEL_PRODUCT_H_
#define MOE_KERNELS_PANEL_PRODUCT_H_

#include <cstdint>

#include "moe/kernels/panels.h"
#include "moe/kernels/product.h"

namespace moe {

class PanelProduct final : public Product {
 public:
  explicit PanelProduct(const Panels& panels);

  void Run(const ProductJob& job, Workspace& workspace,
           const TileSink& sink) const override;

 private:
  // The weights of one row that go in a block.
  int64_t BlockDepth(int64_t rows) const;
  // From `start` to the end of the job, and on into the next one.
  Prefetcher PrefetchFrom(const ProductJob& job, const std::byte* start) const;

  Panels panels_;
};

}  // namespace moe

#endif  // MOE_KERNELS_PANEL_PRODUCT_H_
