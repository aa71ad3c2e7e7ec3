// Which of a matrix's rows each panel holds.

#ifndef MOE_KERNELS_PANEL_ORDER_H_
#define MOE_KERNELS_PANEL_ORDER_H_

#include <algorithm>
#include <cstdint>

#include "moe/base/tensor.h"
#include "moe/kernels/panel.h"

namespace moe {

class PanelOrder {
 public:
  PanelOrder(int64_t rows, bool gated);

  int64_t rows() const { return parts_ * part_rows_; }
  bool gated() const { return parts_ == 2; }
  int64_t panels() const { return CeilDiv(part_rows_, span_); }
  // Columns of a tensor that has one for each row, in this order.
  int64_t width() const { return gated() ? panels() * kPanel : part_rows_; }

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

}  // namespace moe

#endif  // MOE_KERNELS_PANEL_ORDER_H_
