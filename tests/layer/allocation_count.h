// Linking this replaces operator new with one that counts.

#ifndef TESTS_LAYER_ALLOCATION_COUNT_H_
#define TESTS_LAYER_ALLOCATION_COUNT_H_

#include <cstdint>

namespace moe::kit {

// Of all threads, since the program started.
int64_t AllocationCount();

}  // namespace moe::kit

#endif  // TESTS_LAYER_ALLOCATION_COUNT_H_
