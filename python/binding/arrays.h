// Python's arrays as the core's views, and the core's results as Python's
// arrays and exceptions. Only New* and Spares need the interpreter lock.

#ifndef PYTHON_BINDING_ARRAYS_H_
#define PYTHON_BINDING_ARRAYS_H_

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/base/arena.h"
#include "moe/base/buffer.h"
#include "moe/base/tensor.h"
#include "moe/weights/array_view.h"
#include "nanobind/nanobind.h"
#include "nanobind/ndarray.h"

namespace moe::python {

namespace nb = nanobind;

// Of any type and strides. `None` gives an invalid array.
using Array = nb::ndarray<>;  // On any device.
using Input = nb::ndarray<nb::ro, nb::device::cpu>;
using Output = nb::ndarray<nb::device::cpu>;
template <typename T>
using Flat = nb::ndarray<const T, nb::c_contig, nb::device::cpu>;

// Releases the interpreter lock while it lives.
class Unlocked {
 public:
  Unlocked() : thread_(PyEval_SaveThread()) {}
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked();

 private:
  PyThreadState* thread_;
};

// Reaches Python as `type`, or else as the exception that suits the code.
struct Failure {
  absl::Status status;
  PyObject* type = nullptr;
};
void RegisterFailures();

// Throws a Failure for an error.
void Check(const absl::Status& status);
// The same for the result of writing a file, whose errors are OSError.
void CheckWritten(const absl::Status& status);
// For one that must not turn into an ordinary error on its way through the
// core, such as KeyboardInterrupt: this thread's next failed Check throws it
// instead.
void RaiseAtNextCheck(const nb::python_error& error);

void CheckShape(std::string_view name, std::span<const int64_t> shape,
                std::span<const int64_t> wanted);

template <typename T>
T Take(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Refuses all but f32 and bf16.
DType TypeOf(std::string_view name, nb::dlpack::dtype dtype);

// An array of one to three dimensions, of f32, bf16 or f16.
ArrayView ViewOf(std::string_view name, const Array& array, bool interleaved);

// [..., cols] as a matrix. It is copied to `scratch` only if its strides need
// that.
ConstTensor ReadRows(std::string_view name, const Input& array, Arena& scratch);
// The same for a result, which is never copied. Absent for `None`.
Tensor WriteRows(std::string_view name, const Output& array);

template <typename T>
std::span<const T> SpanOf(const Flat<T>& array) {
  return {array.data(), array.is_valid() ? array.size() : 0};
}

// Makes `owner` the capsule's, and returns the capsule.
template <typename T>
nb::capsule NewOwner(T* owner) {
  return nb::capsule(
      owner, [](void* owned) noexcept { delete static_cast<T*>(owned); });
}

template <typename T>
nb::ndarray<nb::numpy> NewNumPy(Buffer values, std::span<const int64_t> shape) {
  const std::vector<size_t> sizes(shape.begin(), shape.end());
  auto* owner = new Buffer(std::move(values));
  return {owner->As<T>(),  sizes.size(), sizes.data(),
          NewOwner(owner), nullptr,      nb::dtype<T>()};
}

template <typename T>
auto NewNumPy(const std::vector<T>& values, std::span<const int64_t> shape) {
  Buffer copy(values.size() * sizeof(T));
  std::ranges::copy(values, copy.As<T>());
  return NewNumPy<T>(std::move(copy), shape);
}

// Memory for gradients, which it takes back when they die, and keeps as long as
// it lives. Clearing new pages for each step would take as long as the step.
class Spares {
 public:
  // For `torch.from_dlpack`. At least 2 MiB, which have pages of their own.
  Array Take(int64_t bytes);

 private:
  using BySize = std::multimap<int64_t, Buffer>;
  std::shared_ptr<BySize> spare_ = std::make_shared<BySize>();
};

}  // namespace moe::python

#endif  // PYTHON_BINDING_ARRAYS_H_
