// Rows of a format as a kernel wants them: in panels (see panel.h), block by
// block. Packing only moves bits, so a panel has the size of its 64 rows.

#ifndef MOE_KERNELS_PANELS_H_
#define MOE_KERNELS_PANELS_H_

#include <cstdint>

#include "moe/formats/format.h"
#include "moe/kernels/kernel.h"

namespace moe {

class Panels {
 public:
  Panels(const Kernel& kernel, const Format& format, int64_t cols);

  const Kernel& kernel() const { return kernel_; }
  const Format& format() const { return format_; }
  const BlockGeometry& geometry() const { return geometry_; }
  int64_t cols() const { return cols_; }
  int64_t padded_cols() const { return RoundUp(cols_, geometry_.granule); }
  int64_t row_words() const { return row_words_; }
  int64_t panel_words() const { return row_words_ * kPanel; }

  // From 64 encoded rows.
  void Pack(const uint32_t* rows, uint32_t* panel) const;
  // Stores `count` of a panel's rows, from `first`.
  void Unpack(const uint32_t* panel, int64_t first, int64_t count,
              uint32_t* rows) const;

  // A block of `weights`, padding included. Floats may be cut anywhere.
  StoredBlock BlockAt(const uint32_t* start, int64_t weights) const {
    return {start, kernel_.line, geometry_.Words(weights),
            geometry_.header_words, geometry_.CodeWords(weights)};
  }

 private:
  // Calls body(first word of a row, words, code words) for each block, or once
  // for the whole row if the blocks make no difference.
  template <typename Body>
  void ForEachPiece(const Body& body) const;

  Kernel kernel_;
  Format format_;
  BlockGeometry geometry_;
  int64_t cols_;
  int64_t row_words_;
};

}  // namespace moe

#endif  // MOE_KERNELS_PANELS_H_
