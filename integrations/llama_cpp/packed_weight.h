// One of ggml's tensors, whose memory holds panels instead of ggml's rows.

#ifndef INTEGRATIONS_LLAMA_CPP_PACKED_WEIGHT_H_
#define INTEGRATIONS_LLAMA_CPP_PACKED_WEIGHT_H_

#include <cstddef>
#include <cstdint>

#include "integrations/llama_cpp/ggml_abi.h"
#include "moe/formats/ggml_type.h"
#include "moe/kernels/panel_product.h"
#include "moe/weights/storage.h"

namespace moe::ggml {

class PackedWeight {
 public:
  // Whether a tensor of this type and shape is packed.
  static bool Suits(const Node& node);
  // Only for a tensor in the plugin's buffers. Null if it is not packed.
  static const PackedWeight* Of(const Node& node) {
    return static_cast<const PackedWeight*>(node.attachment);
  }

  explicit PackedWeight(const Node& node);

  const Format& format() const { return stored_.format(); }
  const Product& product() const { return product_; }
  int64_t bytes() const { return groups_ * group_bytes(); }
  // Each group's rows from `first`, a multiple of kPanel.
  Storage RowsFrom(int64_t first) const;

  // The whole tensor, as ggml has it.
  void Write(const std::byte* from) const;
  void Read(std::byte* to) const;

 private:
  int64_t group_bytes() const {
    return CeilDiv(rows_, kPanel) * product_.panel_bytes();
  }
  // Calls body(panel, where ggml has its rows, their count, room for 64 rows),
  // on several threads.
  template <typename Body>
  void ForEachPanel(const Body& body) const;

  GgmlRows stored_;
  Panels panels_;
  PanelProduct product_;
  int64_t rows_;
  int64_t groups_;
  std::byte* memory_;
};

}  // namespace moe::ggml

#endif  // INTEGRATIONS_LLAMA_CPP_PACKED_WEIGHT_H_
