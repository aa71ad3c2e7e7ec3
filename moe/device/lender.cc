#include "moe/device/lender.h"

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "absl/base/no_destructor.h"

namespace moe {
namespace {

std::atomic<Lender> current_lender = nullptr;

// Never held while the lender runs, which may take locks of its own.
std::mutex loans_mutex;

auto& Loans() {
  static absl::NoDestructor<std::map<void*, std::shared_ptr<void>>> loans;
  return *loans;
}

}  // namespace

void SetLender(Lender lender) { current_lender = lender; }

void* BorrowMemory(int device, int64_t bytes) {
  const Lender lender = current_lender;
  if (lender == nullptr) return nullptr;
  const std::shared_ptr<void> loan = lender(device, bytes);
  if (loan == nullptr) return nullptr;
  const std::lock_guard lock(loans_mutex);
  Loans().emplace(loan.get(), loan);
  return loan.get();
}

bool ReturnMemory(void* memory) {
  std::unique_lock lock(loans_mutex);
  const auto loan = Loans().extract(memory);
  lock.unlock();
  return !loan.empty();
}

}  // namespace moe
