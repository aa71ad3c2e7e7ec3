// The matrices and biases of a set of experts, in any of the layouts that
// checkpoints use, as the sources of a layer's parameters.

#ifndef MOE_PRETRAINED_NETWORK_H_
#define MOE_PRETRAINED_NETWORK_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/pretrained/block.h"
#include "moe/pretrained/schemes.h"
#include "moe/pretrained/sources.h"

namespace moe::pretrained {

struct Layout {
  enum Quirk : uint8_t {
    kUpTransposed = 1,
    kDownTransposed = 2,
    kEitherWay = 4,    // Both are transposed, or neither: the shapes tell.
    kInterleaved = 8,  // Gates are the even rows.
    kFlat = 16,        // The stack of experts is one tall matrix.
  };

  // Of routed experts, as families.cc names them.
  static const Layout& Named(std::string_view name);
  bool Has(Quirk quirk) const { return (quirks & quirk) != 0; }

  std::string_view name;
  // "$0" stands for the expert's index. Without it, the experts are stacked.
  std::string_view prefix;
  // With no `gate`, a gated network has both in `up`, gates first.
  std::string_view gate;
  std::string_view up;
  std::string_view down;
  int quirks = 0;
};

struct NetworkShape {
  int64_t count;  // 0 for the one shared network.
  int64_t d_model;
  bool gated;
  bool bias;
};

class Network {
 public:
  // In the family's layout, or else in another that transformers or MLX would
  // read.
  static Network Routed(const Block& block, std::string_view layout,
                        NetworkShape shape);
  static Network Shared(const Block& block, std::string_view layout,
                        const std::string& prefix, NetworkShape shape);

  // Whether the block has a matrix of the first expert.
  bool IsIn(const Block& block) const;

  // The width as the tensors have it, for a config.json that does not say.
  absl::StatusOr<int64_t> StoredWidth(Block& block,
                                      const Schemes& schemes) const;

  // Adds "<branch>.gate_up" or "<branch>.up", "<branch>.down", and the biases.
  absl::Status Take(Block& block, const Schemes& schemes, int64_t width,
                    const std::string& branch, Sources& sources) const;

  // transformers saves gate and up matrices for identity experts too.
  void IgnoreExperts(Block& block, int64_t first, int64_t count) const;

  const std::string& prefix() const { return prefix_; }

 private:
  Network(const Layout& layout, std::string_view prefix, NetworkShape shape)
      : layout_(layout), prefix_(prefix), shape_(shape) {}

  bool stacked() const;
  std::string NameOf(std::string_view matrix, int64_t expert) const;
  absl::StatusOr<bool> Transposed(Block& block, Layout::Quirk which) const;
  // One for each expert.
  absl::StatusOr<std::vector<Matrix>> TakeMatrices(Block& block,
                                                   const Schemes& schemes,
                                                   std::string_view matrix,
                                                   MatrixShape shape) const;
  absl::StatusOr<std::vector<Matrix>> TakeBiases(Block& block,
                                                 std::string_view matrix,
                                                 int64_t rows) const;

  Layout layout_;
  std::string prefix_;
  NetworkShape shape_;
};

}  // namespace moe::pretrained

#endif  // MOE_PRETRAINED_NETWORK_H_
