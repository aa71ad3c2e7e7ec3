// The product of some input rows with some of one matrix, on one thread. Its
// outputs come in panels of 64, whatever the layout of the weights:
//
//                    x . W^T          x . W
//   packed panels    PanelProduct     TurnedProduct
//   plain rows       RowProduct       ColumnProduct
//   plain columns    ColumnProduct    RowProduct
//
// Each forms a sum in the same order whatever other rows there are.

#ifndef MOE_KERNELS_PRODUCT_H_
#define MOE_KERNELS_PRODUCT_H_

#include <cstddef>
#include <cstdint>

#include "moe/kernels/epilogues.h"
#include "moe/kernels/inputs.h"
#include "moe/kernels/kernel.h"
#include "moe/kernels/panel.h"
#include "moe/kernels/rearrange.h"
#include "moe/kernels/tiles.h"

namespace moe {

// More rows would spread the cost of fetching and decoding a block no further
// than matters, and would push the inputs out of L2.
inline constexpr int64_t kMostRows = 48 * kTileRows;

// Steps in a block: 32 KiB of a whole panel.
inline constexpr int64_t kBlockSteps = 128;

// One thread's memory for products. It needs no initialising.
struct alignas(64) Workspace {
  uint32_t block[Kernel::kScratchWords];
  uint32_t turned[kPanel * kPanel];
  // Four times what one panel needs, for products that take several at once.
  static constexpr int64_t kSumRows = 4 * kMostRows;
  float sums[kSumRows * kPanel];
  const uint32_t* input_rows[kMostRows + kSpareRows];
  float* sum_rows[kSumRows];
};

// Receives a product's results, a tile at a time.
class TileSink {
 public:
  // These sums will be ready one tile from now: a chance to prefetch.
  virtual void Expect(const TileSums& sums) const = 0;
  virtual void Take(const TileSums& sums) const = 0;

 protected:
  ~TileSink() = default;
};

struct ProductJob {
  const std::byte* matrix;
  RowList inputs;  // At most kMostRows, in the product's input layout.
  int64_t first_panel;
  int64_t end_panel;
  // Where this thread goes next, if that is known.
  const std::byte* next_matrix = nullptr;
  int64_t next_panel = 0;
};

class Product {
 public:
  const InputLayout& input() const { return input_; }
  // What reading the weights for one panel of outputs costs.
  int64_t panel_bytes() const { return panel_bytes_; }
  // Whether each row of results still needs RotateBack, in whole panels. That
  // costs far less than undoing the rotation of the weights.
  virtual bool rotates_outputs() const { return false; }

  // With fewer panels than this, a job reads memory in runs that are too short.
  virtual int64_t panels_in_run() const { return 4; }

  virtual void Run(const ProductJob& job, Workspace& workspace,
                   const TileSink& sink) const = 0;

 protected:
  Product(const InputLayout& input, int64_t panel_bytes)
      : input_(input), panel_bytes_(panel_bytes) {}
  ~Product() = default;

  // Gives the sink the sums of a panel, as its tiles finish.
  class Forwarder final : public TileObserver {
   public:
    Forwarder(const TileSink& sink, float* sums, int64_t first_row,
              int64_t panel)
        : sink_(sink), sums_(sums), first_row_(first_row), panel_(panel) {}

    void Expect(int64_t first, int64_t count) override {
      sink_.Expect(Sums(first, count));
    }
    void Finish(int64_t first, int64_t count) override {
      sink_.Take(Sums(first, count));
    }

   private:
    TileSums Sums(int64_t first, int64_t count) const {
      return {sums_ + first * kPanel, first_row_ + first, count, panel_};
    }

    const TileSink& sink_;
    float* sums_;
    int64_t first_row_;
    int64_t panel_;
  };

  // Lists the job's inputs, and its sums for so many panels, in `workspace`.
  static BlockProduct Begin(const ProductJob& job, Workspace& workspace,
                            int64_t panels = 1);

 private:
  InputLayout input_;
  int64_t panel_bytes_;
};

// The tiles for a format's values as floats: bf16 unless that would lose bits.
Tiles FloatTilesFor(const Format& format);

}  // namespace moe

#endif  // MOE_KERNELS_PRODUCT_H_
