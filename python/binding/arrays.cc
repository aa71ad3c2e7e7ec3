#include "python/binding/arrays.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "moe/base/status.h"

namespace moe::python {
namespace {

thread_local std::exception_ptr held_back;

constexpr nb::dlpack::dtype kBFloat16{
    static_cast<uint8_t>(nb::dlpack::dtype_code::Bfloat), 16, 1};

// The array's type and shape as a matrix. The stride is 0 if its memory is not
// laid out as one.
template <typename Array>
auto MatrixOf(std::string_view name, const Array& array) {
  if (array.ndim() == 0) Check(Invalid(name, " is a scalar"));
  const DType type = TypeOf(name, array.dtype());
  const size_t last = array.ndim() - 1;
  const auto cols = static_cast<int64_t>(array.shape(last));
  bool regular = (cols <= 1 || array.stride(last) == 1) &&
                 reinterpret_cast<uintptr_t>(array.data()) % SizeOf(type) == 0;
  int64_t rows = 1;
  int64_t stride = cols;
  for (size_t axis = last; axis-- > 0;) {
    if (array.shape(axis) == 1) continue;
    if (rows == 1) stride = array.stride(axis);
    regular &= array.stride(axis) == rows * stride;
    rows *= static_cast<int64_t>(array.shape(axis));
  }
  if (!regular || stride < cols) stride = 0;
  return BasicTensor(array.data(), type, rows, cols, rows == 0 ? cols : stride);
}

void Gather(const Input& array, Tensor to) {
  const size_t last = array.ndim() - 1;
  const int64_t size = SizeOf(to.type);
  for (int64_t row = 0; row < to.rows; ++row) {
    const auto* from = static_cast<const std::byte*>(array.data());
    int64_t rest = row;
    for (size_t axis = last; axis-- > 0;) {
      const auto length = static_cast<int64_t>(array.shape(axis));
      from += rest % length * array.stride(axis) * size;
      rest /= length;
    }
    for (int64_t col = 0; col < to.cols; ++col)
      std::memcpy(to.At(row, col), from + col * array.stride(last) * size,
                  size);
  }
}

// By size. The interpreter lock guards them.
std::multimap<int64_t, Buffer>& SpareResults() {
  static absl::NoDestructor<std::multimap<int64_t, Buffer>> spare;
  return *spare;
}

void Recycle(void* owned) noexcept {
  constexpr int64_t kLeastBytes = 2 << 20;  // These have pages of their own.
  const std::unique_ptr<Buffer> buffer(static_cast<Buffer*>(owned));
  const int64_t bytes = buffer->bytes();
  // The system takes the pages if it runs short.
  if (bytes >= kLeastBytes &&
      madvise(buffer->As<void>(), bytes, MADV_FREE) == 0)
    SpareResults().emplace(bytes, std::move(*buffer));
}

PyObject* ExceptionFor(const absl::Status& status) {
  // A full disk has the same code as a failed allocation.
  if (absl::StrContains(status.message(), "cannot write ") &&
      !absl::IsPermissionDenied(status)) {
    return PyExc_OSError;
  }
  switch (status.code()) {
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kNotFound:
    case absl::StatusCode::kAlreadyExists:
    case absl::StatusCode::kOutOfRange:
    case absl::StatusCode::kDataLoss:
      return PyExc_ValueError;
    case absl::StatusCode::kPermissionDenied:
      return PyExc_PermissionError;
    case absl::StatusCode::kResourceExhausted:
      return PyExc_MemoryError;
    default:
      return PyExc_RuntimeError;
  }
}

}  // namespace

void Raise(const absl::Status& error) {
  // A message may quote a file's bytes.
  const nb::object message = nb::steal(PyUnicode_DecodeUTF8(
      error.message().data(), std::ssize(error.message()), "replace"));
  PyErr_SetObject(ExceptionFor(error), message.ptr());
}

void RaiseAtNextCheck(const nb::python_error& error) {
  held_back = std::make_exception_ptr(error);
}

void Check(const absl::Status& status) {
  if (status.ok()) return;
  const nb::gil_scoped_acquire lock;
  if (held_back) std::rethrow_exception(std::exchange(held_back, nullptr));
  Raise(status);
  throw nb::python_error();
}

void CheckShape(std::string_view name, std::span<const int64_t> shape,
                std::span<const int64_t> wanted) {
  if (std::ranges::equal(shape, wanted)) return;
  Check(Invalid(name, " is [", absl::StrJoin(wanted, ", "), "], but got [",
                absl::StrJoin(shape, ", "), "]"));
}

DType TypeOf(std::string_view name, nb::dlpack::dtype dtype) {
  if (dtype == nb::dtype<float>()) return DType::kF32;
  if (dtype == kBFloat16) return DType::kBF16;
  throw nb::type_error(
      absl::StrCat(name, " must be float32 or bfloat16").c_str());
}

ConstTensor ReadRows(std::string_view name, const Input& array,
                     Arena& scratch) {
  const ConstTensor matrix = MatrixOf(name, array);
  if (matrix.stride >= matrix.cols) return matrix;
  const Tensor copy =
      scratch.AllocateTensor(matrix.type, matrix.rows, matrix.cols);
  Gather(array, copy);
  return copy;
}

Tensor WriteRows(std::string_view name, const Output& array) {
  if (!array.is_valid()) return {};
  const Tensor matrix = MatrixOf(name, array);
  if (matrix.stride < matrix.cols)
    Check(Invalid(name, " must have contiguous, evenly spaced rows"));
  return matrix;
}

Buffer NewResult(int64_t bytes) {
  auto spare = SpareResults().extract(bytes);
  return spare ? std::move(spare.mapped()) : Buffer(bytes);
}

nb::ndarray<> NewCapsule(Buffer values, DType type,
                         std::span<const int64_t> shape) {
  const std::vector<size_t> sizes(shape.begin(), shape.end());
  auto* owner = new Buffer(std::move(values));
  return {owner->As<void>(),
          sizes.size(),
          sizes.data(),
          nb::capsule(owner, Recycle),
          nullptr,
          type == DType::kF32 ? nb::dtype<float>() : kBFloat16,
          nb::device::cpu::value};
}

}  // namespace moe::python
