// A stack of matrices: a format, the kernel that was chosen for it, and a place
// in memory. Weights that are written are packed for the kernel. Those that are
// borrowed or viewed, and those of a format with no kernel, stay plain.

#ifndef BACKENDS_HIGHWAY_CPU_MATRIX_H_
#define BACKENDS_HIGHWAY_CPU_MATRIX_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "moe/kernels/column_product.h"
#include "moe/kernels/panel_order.h"
#include "moe/kernels/panel_product.h"
#include "moe/kernels/row_product.h"
#include "moe/kernels/turned_product.h"
#include "moe/parameters/parameter.h"
#include "moe/weights/expert_cache.h"
#include "moe/weights/storage.h"

namespace moe {

class CpuMatrix final : public Parameter {
 public:
  explicit CpuMatrix(ParameterSpec given);

  const PanelOrder& order() const { return order_; }
  const Storage& storage() const { return storage_; }
  // For the products that take its values as floats.
  const Tiles& float_tiles() const { return float_tiles_; }

  // x . W^T
  const Product& forward() const;
  // x . W
  const Product& backward() const;
  // If the weights are plain, where their rows lie, which is the order in which
  // backward() needs the columns of x. Else null, for the order of the panels.
  const PlainOutputs* plain_outputs() const {
    return plain_ ? &plain_->outputs : nullptr;
  }

  void ReadEncoded(RowRange range, uint32_t* words) const override;
  RowReader OpenReader() const override {
    return storage_.pager() == nullptr ? Parameter::OpenReader()
                                       : open_paged_();
  }
  bool Resident(int64_t group) const override {
    return storage_.pager() == nullptr || storage_.pager()->Resident(group);
  }

 private:
  struct Packed {
    Panels panels;
    PanelProduct forward;
    TurnedProduct backward;
  };
  struct Plain {
    std::optional<ArrayView> floats;  // Or else rows in the format.
    PlainOutputs outputs;
    bool transposed;
    RowProduct along_lines;
    ColumnProduct across_lines;
  };

  absl::Status Store(Context& context, EncodedRows source) override;
  absl::Status Adopt(Context& context, const ArrayView& values) override;
  absl::Status AdoptRows(Context& context, Storage rows) override;
  absl::Status AdoptPaged(PagedRows&& rows) override;

  int64_t GroupBytes() const;
  // Stores those groups' rows, packed if they can be.
  absl::Status Fill(Context& context, EncodedRows source,
                    std::span<const PagedGroups::Wanted> groups) const;
  absl::Status Pack(Context& context, EncodedRows source,
                    std::span<const PagedGroups::Wanted> groups) const;
  // For storage that Fill has written, or will.
  void UseFilled(Storage storage);
  void UsePlain(Storage storage, const std::optional<ArrayView>& floats);

  PanelOrder order_;
  Tiles float_tiles_;
  std::optional<Packed> packed_;  // If the format has a kernel.
  std::optional<Plain> plain_;    // If the weights are plain at present.
  Storage storage_;
  std::function<RowReader()> open_paged_;  // If the storage is paged.
};

}  // namespace moe

#endif  // BACKENDS_HIGHWAY_CPU_MATRIX_H_
