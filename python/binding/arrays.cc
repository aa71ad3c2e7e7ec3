#include "python/binding/arrays.h"

#include <sys/mman.h>
#include <unistd.h>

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

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "moe/base/device.h"
#include "moe/base/status.h"

namespace moe::python {
namespace {

thread_local std::exception_ptr held_back;

constexpr nb::dlpack::dtype kBFloat16{
    static_cast<uint8_t>(nb::dlpack::dtype_code::Bfloat), 16, 1};
constexpr nb::dlpack::dtype kFloat16{
    static_cast<uint8_t>(nb::dlpack::dtype_code::Float), 16, 1};

// The array's type and shape as a matrix. The stride is 0 if its memory is not
// laid out as one.
template <typename Source>
auto MatrixOf(std::string_view name, const Source& array) {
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

PyObject* ExceptionFor(const absl::Status& status) {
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

void Raise(const Failure& failure) {
  const std::string_view text = failure.status.message();
  // A message may quote a file's bytes.
  const nb::object message =
      nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
  PyErr_SetObject(
      failure.type != nullptr ? failure.type : ExceptionFor(failure.status),
      message.ptr());
}

}  // namespace

Unlocked::~Unlocked() {
  try {
    PyEval_RestoreThread(thread_);
  } catch (...) {
    // At exit, Python before 3.14 ends a daemon thread by unwinding it from
    // here, which would abort the process. Later versions wait, as we do.
    while (true) pause();
  }
}

void RegisterFailures() {
  nb::register_exception_translator([](const std::exception_ptr& error, void*) {
    try {
      std::rethrow_exception(error);
    } catch (const Failure& failure) {
      Raise(failure);
    } catch (const DeviceFailure& failure) {
      Raise({{failure.code, failure.message}});
    }
  });
}

void RaiseAtNextCheck(const nb::python_error& error) {
  held_back = std::make_exception_ptr(error);
}

void Check(const absl::Status& status) {
  if (status.ok()) return;
  if (held_back) std::rethrow_exception(std::exchange(held_back, nullptr));
  throw Failure{status};
}

void CheckWritten(const absl::Status& status) {
  if (status.ok()) return;
  throw Failure{status, absl::IsPermissionDenied(status) ? PyExc_PermissionError
                                                         : PyExc_OSError};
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

ArrayView ViewOf(std::string_view name, const Array& array, bool interleaved) {
  const auto stride = [&](size_t from_end) {
    return from_end <= array.ndim() ? array.stride(array.ndim() - from_end) : 0;
  };
  Scalar type = Scalar::kF16;
  if (array.dtype() != kFloat16) {
    type = TypeOf(name, array.dtype()) == DType::kF32 ? Scalar::kF32
                                                      : Scalar::kBF16;
  }
  return {array.data(), type, stride(3), stride(2), stride(1), interleaved};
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

Array Spares::Take(int64_t bytes) {
  struct Lease {
    ~Lease() {
      // The system takes the pages if it runs short.
      const std::shared_ptr<BySize> spare = home.lock();
      if (spare && madvise(buffer.As<void>(), buffer.bytes(), MADV_FREE) == 0)
        spare->emplace(buffer.bytes(), std::move(buffer));
    }
    Buffer buffer;
    std::weak_ptr<BySize> home;
  };
  auto found = spare_->extract(bytes);
  auto* lease =
      new Lease{found ? std::move(found.mapped()) : Buffer(bytes), spare_};
  return {lease->buffer.As<void>(), {static_cast<size_t>(bytes)},
          NewOwner(lease),          {},
          nb::dtype<uint8_t>(),     nb::device::cpu::value};
}

}  // namespace moe::python
