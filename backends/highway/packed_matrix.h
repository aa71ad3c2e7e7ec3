// A stack of matrices, packed once into panels (see kernels/panel.h). Packing
// only moves words, so it is the same for every format.

#ifndef BACKENDS_HIGHWAY_PACKED_MATRIX_H_
#define BACKENDS_HIGHWAY_PACKED_MATRIX_H_

#include <algorithm>
#include <cstdint>

#include "moe/base/buffer.h"
#include "moe/parameters/parameter.h"

namespace moe {

// Which of a matrix's rows each panel holds.
class PanelOrder {
 public:
  explicit PanelOrder(const ParameterSpec& spec);

  int64_t panels() const { return CeilDiv(part_rows_, span_); }
  // Columns of a tensor that has one for each row, in this order.
  int64_t width() const {
    return parts_ == 1 ? part_rows_ : panels() * parts_ * span_;
  }

  // Calls body(column in the panel, first row, count) for each run of rows.
  template <typename Body>
  void ForEachRun(int64_t panel, const Body& body) const {
    for (int64_t part = 0; part < parts_; ++part) {
      body(part * span_, part * part_rows_ + panel * span_,
           std::min(span_, part_rows_ - panel * span_));
    }
  }

  struct Place {
    int64_t panel;
    int64_t column;
    int64_t run;  // How many rows lie side by side from here.
  };
  Place Locate(int64_t row) const;

 private:
  int64_t parts_;  // Gates and ups, or just one.
  int64_t part_rows_;
  int64_t span_;  // Rows of one part in a panel.
};

class PackedMatrix final : public Parameter {
 public:
  explicit PackedMatrix(ParameterSpec spec);

  const PanelOrder& order() const { return order_; }
  const uint32_t* Group(int64_t group) const { return Panel(group, 0); }

  void ReadEncoded(RowRange range, uint32_t* words) const override;

 private:
  absl::Status Store(Context& context, EncodedRows source) override;
  uint32_t* Panel(int64_t group, int64_t panel) const;

  PanelOrder order_;
  int64_t row_words_;
  Buffer words_;
};

}  // namespace moe

#endif  // BACKENDS_HIGHWAY_PACKED_MATRIX_H_
