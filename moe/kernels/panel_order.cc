#include "moe/kernels/panel_order.h"

#include <algorithm>
#include <cstdint>

namespace moe {

PanelOrder::PanelOrder(int64_t rows, bool gated)
    : parts_(gated ? 2 : 1),
      part_rows_(rows / parts_),
      span_(kPanel / parts_) {}

PanelOrder::Place PanelOrder::Locate(int64_t row) const {
  const int64_t within = row % part_rows_;
  return {within / span_, row / part_rows_ * span_ + within % span_,
          std::min(span_ - within % span_, part_rows_ - within)};
}

}  // namespace moe
