// With LD_PRELOAD, makes Highway see a CPU that has nothing beyond AVX2, so
// that one build can be tested as such a machine would run it.

#include <dlfcn.h>
#include <pthread.h>

#include <cstdint>

#include "hwy/targets.h"

namespace {

// This library also enters processes that have no Highway, so it links none.
template <typename Function>
Function* Real(const char* symbol) {
  return reinterpret_cast<Function*>(
      dlsym(dlopen("libhwy.so.1", RTLD_LAZY | RTLD_NOLOAD), symbol));
}

int64_t RealTargets() {
  return Real<int64_t()>("_ZN3hwy16SupportedTargetsEv")();
}

void SetRealTargets(int64_t targets) {
  Real<void(int64_t)>("_ZN3hwy26SetSupportedTargetsForTestEl")(targets);
}

int64_t Limit() {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  static int64_t limit = 0;
  pthread_once(&once, [] {
    limit = RealTargets() & ~(HWY_AVX2 - 1);  // Better targets have lower bits.
    SetRealTargets(limit);
  });
  return limit;
}

}  // namespace

namespace hwy {

int64_t SupportedTargets() {
  Limit();
  return RealTargets();
}

void SetSupportedTargetsForTest(int64_t targets) {
  SetRealTargets(targets == 0 ? Limit() : targets & Limit());
}

}  // namespace hwy
