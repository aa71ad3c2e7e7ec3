// A named array of a layer, in storage that its backend chooses. Whatever the
// storage, it is read and written as rows in its Format.
//
// Reading is safe from many threads. Writing is not safe beside any other use.

#ifndef MOE_PARAMETERS_PARAMETER_H_
#define MOE_PARAMETERS_PARAMETER_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "moe/base/context.h"
#include "moe/base/random.h"
#include "moe/formats/format.h"
#include "moe/weights/array_view.h"
#include "moe/weights/storage.h"

namespace moe {

class ExpertCache;

struct RowRange {
  int64_t group;
  int64_t first;
  int64_t count;
};

struct ParameterSpec {
  int64_t cols() const { return shape.back(); }
  int64_t rows() const {
    return shape.size() < 2 ? 1 : shape[shape.size() - 2];
  }
  int64_t groups() const { return shape.size() < 3 ? 1 : shape.front(); }
  int64_t size() const { return groups() * rows() * cols(); }
  int64_t row_words() const { return format.RowWords(cols()); }
  int64_t bytes() const { return groups() * rows() * row_words() * 4; }

  // Rows are written in these ranges, in order, which keep gates and ups apart.
  // How a row is rounded may depend on the others in its range.
  int64_t ranges() const;
  RowRange Range(int64_t index) const;

  // Where `range` starts in the whole layer's parameter, and how many of its
  // rows lie together there.
  RowRange InWhole(RowRange range) const {
    if (held.empty()) return range;
    if (shape.size() == 2) return {0, held[range.first], 1};
    return {held[range.group], range.first, range.count};
  }

  std::string name;
  // [cols], [rows, cols] or [groups, rows, cols]. A matrix has a row for each
  // output, as in PyTorch.
  std::vector<int64_t> shape;
  Format format;
  // The first half of the rows are gates for the second half.
  bool gated = false;
  // The first dimension counts routed experts, of which a token uses K.
  bool per_expert = false;
  // False for a buffer: saved, but with no gradient, decay or optimizer step.
  bool trainable = true;
  // Seeded initial values have this mean and standard deviation.
  float initial_mean = 0;
  float initial_deviation = 0;
  // If the experts are divided among ranks, those that the first dimension
  // counts here. The layer sets it.
  std::vector<int32_t> held;
  // A factor of a low-rank adapter, which a stored model may lack,
  bool adapter = false;
  // and what lies under one: trained only if Gradients::Track is asked to.
  bool frozen = false;
};

// Stores rows in some parameter's format. It is called from many threads, each
// with its own `scratch`, and is fastest when groups are read in order.
using RowReader = std::function<absl::Status(RowRange range, uint32_t* words,
                                             Arena& scratch)>;

// Rows that stay in a file until they are needed.
struct PagedRows {
  std::shared_ptr<ExpertCache> cache;
  std::function<RowReader()> open;
  // Starts to read a group in the background. May be empty.
  std::function<void(int64_t group)> read_ahead;
};

class Parameter {
 public:
  // Stores the rows of `range`, row_words() each, at `words`.
  using EncodedRows = absl::FunctionRef<absl::Status(
      RowRange range, uint32_t* words, int worker)>;
  // Stores the rows of `range`, cols() each, at `values`.
  using FloatRows = absl::FunctionRef<absl::Status(RowRange range,
                                                   float* values, int worker)>;

  // No range that a source is asked for has more rows than this.
  static constexpr int64_t kMostRowsAtOnce = 64;

  explicit Parameter(ParameterSpec spec) : spec_(std::move(spec)) {}
  virtual ~Parameter() = default;

  const ParameterSpec& spec() const { return spec_; }

  // The device that the parameter's layer runs on, or null.
  Device* device() const { return device_; }
  // Whether the values are only there, and so are updated there.
  virtual bool LivesOnDevice() const { return false; }
  // Whether a product would find this group in memory, and not read a file.
  virtual bool Resident(int64_t /*group*/) const { return true; }

  // Whether it was written, or holds borrowed values.
  bool has_values() const { return has_values_; }
  // Counts writes.
  int64_t version() const { return version_; }

  // Replaces every value. `source` is called from several threads, exactly
  // once for each row. It may read the old rows of its own range, even into
  // `words`. Memory is allocated by the first write.
  absl::Status WriteEncoded(Context& context, EncodedRows source);
  // The same, rounding to the format.
  absl::Status WriteFloats(Context& context, FloatRows source);
  // From all the values, in row-major order.
  absl::Status Assign(Context& context, std::span<const float> values);
  // The initial values for `key`, whatever the backend and the threads.
  absl::Status Initialize(Context& context, RandomKey key);

  // Computes with the caller's values, which must last until Release, the next
  // Borrow or a write. They are read in place if the backend can, and else
  // copied now; to be sure that a change to them is seen, borrow them again.
  // This counts as no write, so the caller answers for a backward pass having
  // the weights of its forward pass.
  absl::Status Borrow(Context& context, const ArrayView& values);
  // A write that copies nothing, if the backend can help it: each group of
  // `rows` is that group's rows in the format, one after another.
  absl::Status ViewRows(Context& context, Storage rows);
  // A write that reads nothing yet. Results have the bits that they would have
  // after WriteEncoded, and a pass fails if its rows cannot be read.
  absl::Status Page(PagedRows rows);
  // Leaves the parameter without values.
  void Release() { has_values_ = false; }

  // These throw a DeviceFailure if the rows are paged, and cannot be read.
  virtual void ReadEncoded(RowRange range, uint32_t* words) const = 0;
  void ReadFloats(RowRange range, float* values) const;
  // All the values, in row-major order.
  std::vector<float> ToFloats() const;
  // For reading many ranges, with errors as statuses. It refers to this object.
  virtual RowReader OpenReader() const;

 protected:
  // For a write that does not go through Store.
  void CountWrite() {
    ++version_;
    has_values_ = true;
  }

  // For Borrow. This one stores a copy of values that are in main memory.
  virtual absl::Status Adopt(Context& context, const ArrayView& values);
  // For ViewRows. This one stores a copy.
  virtual absl::Status AdoptRows(Context& context, Storage rows);
  // For Page. This one refuses.
  virtual absl::Status AdoptPaged(PagedRows&& rows);

 private:
  friend class ParameterSet;  // Sets `held` and the device.

  virtual absl::Status Store(Context& context, EncodedRows source) = 0;

  absl::Status StoreFloats(Context& context, FloatRows source);

  ParameterSpec spec_;
  bool has_values_ = false;
  int64_t version_ = 0;
  Device* device_ = nullptr;
};

}  // namespace moe

#endif  // MOE_PARAMETERS_PARAMETER_H_
