// A layer whose values lie elsewhere: in a file of ours, in a published
// checkpoint, or in a live MoELayer. They are read a few rows at a time, so
// loading, converting and saving never hold a second copy.

#ifndef MOE_IO_STORED_LAYER_H_
#define MOE_IO_STORED_LAYER_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/base/arena.h"
#include "moe/base/context.h"
#include "moe/config/config.h"
#include "moe/layer/layer.h"
#include "moe/parameters/parameter.h"
#include "moe/weights/expert_cache.h"

namespace moe {

struct StoredParameter {
  using Reader = RowReader;

  // Writes `parameter`, which has this shape or holds some of these experts. If
  // it has this format too, the words are kept as they are.
  absl::Status CopyTo(Context& context, Parameter& parameter) const;

  ParameterSpec spec;
  // A reader may hold buffers, so one is opened for each pass.
  std::function<Reader()> open;
  // Starts to read a group in the background. May be empty.
  std::function<void(int64_t group)> read_ahead;
};

// Reads rows of `spec` through `read`, as values.
absl::Status ReadValues(const ParameterSpec& spec,
                        const StoredParameter::Reader& read, RowRange range,
                        std::span<float> values, Arena& scratch);

struct StoredLayer {
  // A view of `layer`, which must outlive it.
  static StoredLayer Of(const MoELayer& layer);

  // Null if there is none of that name.
  const StoredParameter* Find(std::string_view name) const;

  absl::StatusOr<MoELayer> Load() const { return Load(config); }
  // The same weights with another backend, format or router. A new router's own
  // parameters and new adapters get their initial values, and the old router's
  // are left out; any other difference in the parameters is an error.
  // The stored format, with the default `scale_group`, keeps the stored one.
  // On ranks, each reads only the experts that it is to hold.
  absl::StatusOr<MoELayer> Load(const LayerConfig& changed,
                                const Parallelism& parallelism = {}) const;
  // The same on the caller's threads. Those above start the config's.
  absl::StatusOr<MoELayer> Load(Context& context, const LayerConfig& changed,
                                const Parallelism& parallelism = {}) const;
  // The same, but the routed experts' matrices stay in their files until a pass
  // needs them, and then take their memory from `cache`. The bits are the same.
  absl::StatusOr<MoELayer> Page(
      const LayerConfig& changed,
      const std::shared_ptr<ExpertCache>& cache) const;
  absl::StatusOr<MoELayer> Page(
      Context& context, const LayerConfig& changed,
      const std::shared_ptr<ExpertCache>& cache) const;
  // Whether Load(changed) would find that the parameters fit.
  absl::Status CheckFits(const LayerConfig& changed) const;

  LayerConfig config;
  std::vector<StoredParameter> parameters;
  // Set in a view of one rank's part of a layer, which can only be saved.
  const Partition* partition = nullptr;
};

// The MoE layers of a model. moe/pretrained/open_model.h opens any kind.
class StoredModel {
 public:
  virtual ~StoredModel() = default;

  // In a few words, such as the family's name.
  virtual std::string Description() const = 0;

  // The indices of the MoE layers, rising. There is at least one.
  virtual std::vector<int64_t> Layers() const = 0;

  // Reads headers alone. The result does not depend on this object's life. An
  // index that is not among Layers() is an error that lists them.
  absl::StatusOr<StoredLayer> Layer(int64_t index) const;

 protected:
  absl::Status CheckIndex(int64_t index) const;

 private:
  virtual absl::StatusOr<StoredLayer> Describe(int64_t index) const = 0;
};

// Rising numbers in short, such as "0, 3-60".
std::string RangesText(std::span<const int64_t> numbers);

}  // namespace moe

#endif  // MOE_IO_STORED_LAYER_H_
