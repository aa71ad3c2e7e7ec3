#include "python/binding/allocator.h"

#include <cstdint>
#include <memory>

#include "absl/strings/str_cat.h"
#include "moe/base/status.h"
#include "moe/device/lender.h"
#include "python/binding/arrays.h"

namespace moe::python {
namespace {

nb::handle allocator;  // Never released: layers may outlive the module.

std::shared_ptr<void> Lend(int gpu, int64_t bytes) {
  const nb::gil_scoped_acquire locked;
  try {
    nb::object owner = allocator(gpu, bytes);
    if (owner.is_none()) return nullptr;
    const auto address = nb::cast<uintptr_t>(owner.attr("data_ptr")());
    // NOLINTNEXTLINE(performance-no-int-to-ptr): Python has it as a number.
    return {reinterpret_cast<void*>(address), [held = owner.release()](void*) {
              if (!nb::is_alive()) return;
              const nb::gil_scoped_acquire relocked;
              held.dec_ref();
            }};
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) RaiseAtNextCheck(error);
    throw DeviceFailure(absl::ResourceExhaustedError(
        absl::StrCat("out of GPU memory: ", nb::str(error.value()).c_str())));
  }
}

}  // namespace

void AllocateWith(nb::callable allocate) {
  allocator = allocate.release();
  SetLender(Lend);
}

}  // namespace moe::python
