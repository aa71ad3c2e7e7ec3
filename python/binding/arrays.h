// Python's arrays as the core's views, and the core's results as Python's
// arrays and exceptions. Only Raise and New* need the interpreter lock.

#ifndef PYTHON_BINDING_ARRAYS_H_
#define PYTHON_BINDING_ARRAYS_H_

#include <cstdint>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/base/arena.h"
#include "moe/base/buffer.h"
#include "moe/base/tensor.h"
#include "nanobind/nanobind.h"
#include "nanobind/ndarray.h"

namespace moe::python {

namespace nb = nanobind;

// Of any type and strides. `None` gives an invalid array.
using Input = nb::ndarray<nb::ro, nb::device::cpu>;
using Output = nb::ndarray<nb::device::cpu>;
template <typename T>
using Flat = nb::ndarray<const T, nb::c_contig, nb::device::cpu>;

// Throws the Python exception that suits an error.
void Check(const absl::Status& status);
// For one that must not turn into an ordinary error on its way through the
// core, such as KeyboardInterrupt: this thread's next failed Check throws it
// instead.
void RaiseAtNextCheck(const nb::python_error& error);
// Sets that exception, under the interpreter lock.
void Raise(const absl::Status& error);

void CheckShape(std::string_view name, std::span<const int64_t> shape,
                std::span<const int64_t> wanted);

template <typename T>
T Take(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Refuses all but f32 and bf16.
DType TypeOf(std::string_view name, nb::dlpack::dtype dtype);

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
nb::ndarray<nb::numpy> NewNumPy(std::vector<T> values,
                                std::span<const int64_t> shape) {
  const std::vector<size_t> sizes(shape.begin(), shape.end());
  auto* owner = new std::vector<T>(std::move(values));
  return {owner->data(),   sizes.size(), sizes.data(),
          NewOwner(owner), nullptr,      nb::dtype<T>()};
}

// For large results, which threads can fill without one of them clearing it
// first.
template <typename T>
nb::ndarray<nb::numpy> NewNumPy(Buffer values, std::span<const int64_t> shape) {
  const std::vector<size_t> sizes(shape.begin(), shape.end());
  auto* owner = new Buffer(std::move(values));
  return {owner->As<T>(),  sizes.size(), sizes.data(),
          NewOwner(owner), nullptr,      nb::dtype<T>()};
}

// Memory for NewCapsule, which takes it back when the array dies. Clearing new
// pages for each step's gradients would take as long as computing them.
Buffer NewResult(int64_t bytes);

// For `torch.from_dlpack`.
nb::ndarray<> NewCapsule(Buffer values, DType type,
                         std::span<const int64_t> shape);

}  // namespace moe::python

#endif  // PYTHON_BINDING_ARRAYS_H_
