// The product of some input rows with some panels of one packed matrix, on one
// thread: blocking, decoding and prefetching, for every format.

#ifndef BACKENDS_HIGHWAY_KERNELS_PRODUCT_H_
#define BACKENDS_HIGHWAY_KERNELS_PRODUCT_H_

#include <cstdint>

#include "backends/highway/kernels/decoders.h"
#include "backends/highway/kernels/epilogues.h"
#include "backends/highway/kernels/inputs.h"
#include "backends/highway/kernels/panel.h"
#include "backends/highway/kernels/rearrange.h"
#include "backends/highway/kernels/tiles.h"
#include "moe/formats/format.h"

namespace moe {

// More rows would spread the cost of fetching and decoding a block no further
// than matters, and would push the inputs out of L2.
inline constexpr int64_t kMostRows = 48 * kTileRows;

// Steps in a block: 32 KiB of a whole panel.
inline constexpr int64_t kBlockSteps = 128;

// One thread's memory for products. It needs no initialising.
struct alignas(64) Workspace {
  uint32_t block[2 * kBlockSteps * kPanel];  // Widening doubles the steps.
  uint32_t turned[kPanel * kPanel];
  float sums[kMostRows * kPanel];
  float scales[kPanel];
  const uint32_t* input_rows[kMostRows + kSpareRows];
  float* sum_rows[kMostRows];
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
  const uint32_t* matrix;  // Its first panel.
  RowList inputs;          // At most kMostRows, in the product's input layout.
  int64_t first_panel;
  int64_t end_panel;
  // Where this thread goes next, if that is known.
  const uint32_t* next_matrix = nullptr;
  int64_t next_panel = 0;
};

// The format that weights are multiplied in when they are transposed. A block's
// scale then varies along the reduction axis, so it is applied as they decode.
Format TransposedFormat(const Format& stored);

class Product {
 public:
  // x . W^T, for a packed matrix with rows of `cols` weights.
  static Product Forward(const TileKernels& kernels, const Format& format,
                         int64_t cols);
  // x . W, where x has `rows` columns in the order of the panels. Each block is
  // decoded and transposed as it is used, so there is no second copy of W.
  static Product Transposed(const TileKernels& kernels, const Format& format,
                            int64_t rows, int64_t cols);

  const InputLayout& input() const { return input_; }
  // Whether each row of results still needs RotateBack, in whole panels. That
  // costs far less than undoing the rotation of the weights.
  bool rotates_outputs() const { return transposed_ && stored_.rotated(); }
  // What reading the weights for one panel of outputs costs.
  int64_t panel_bytes() const { return format_.RowWords(depth_) * kPanel * 4; }

  void Run(const ProductJob& job, Workspace& workspace,
           const TileSink& sink) const;

 private:
  Product(const TileKernels& kernels, const Format& stored, int64_t depth,
          int64_t cols, bool transposed);

  // For one row of a block.
  struct BlockShape {
    int64_t steps;
    int64_t words;
    int64_t code_words;
  };

  // The weights of one row that go in a block.
  int64_t BlockDepth(int64_t rows) const;
  BlockShape ShapeOf(int64_t weights) const;

  // For the strip of a block whose first word is at `strip`.
  DecodeJob DecodeJobAt(const uint32_t* strip, const BlockShape& shape,
                        Workspace& workspace) const;
  const float* ScalesAt(const uint32_t* strip,
                        const Workspace& workspace) const;

  // These two run one block over all its strips.
  void RunStoredBlock(const uint32_t* start, const BlockShape& shape,
                      Prefetcher prefetcher, BlockProduct block,
                      Workspace& workspace) const;
  void RunTransposedBlock(const ProductJob& job, int64_t panel, int64_t first,
                          BlockProduct block, Workspace& workspace) const;
  // Stores 64 columns of a stored panel at `out`, transposed. Returns the
  // steps.
  int64_t TurnSquare(const uint32_t* stored_panel, int64_t first_col,
                     Workspace& workspace, uint32_t* out) const;
  // Stores columns of a stored panel in `workspace.turned`, a line for each.
  void Expand(const uint32_t* stored_panel, int64_t first_col, int64_t end_col,
              Workspace& workspace) const;
  // Where the words of a stored row that are first needed for `col` begin.
  int64_t FirstWordFor(int64_t col) const;
  // Runs the passes over one strip, and spreads `prefetch_bytes` over them.
  void DecodeAndMultiply(DecodeJob decode, BlockProduct block,
                         int64_t prefetch_bytes, Workspace& workspace) const;
  // From `start` to the end of the job, and on into the next one.
  Prefetcher PrefetchFrom(const ProductJob& job, const uint32_t* start) const;

  TileKernels kernels_;
  Format stored_;
  Format format_;           // Of the weights as they are multiplied.
  BlockGeometry geometry_;  // Of `stored_`.
  Decoder decoder_;
  InputLayout input_;
  bool transposed_;
  int64_t depth_;  // The length of the reduction, padded.
  int64_t cols_;   // Of a stored row, padded.
  int64_t row_words_;
};

// Runs a block that covers a whole panel, strip by strip.
void MultiplyStrips(const TileKernels& kernels, Arithmetic arithmetic,
                    BlockProduct block);

}  // namespace moe

#endif  // BACKENDS_HIGHWAY_KERNELS_PRODUCT_H_
