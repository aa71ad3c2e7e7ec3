// Mutations of text, most of which leave JSON well formed. They get further
// into a reader than changed bytes do.

#ifndef TESTS_FUZZ_MUTATE_H_
#define TESTS_FUZZ_MUTATE_H_

#include <cstdint>
#include <string>
#include <string_view>

namespace moe::fuzz {

// Changes a few words, numbers or lines of `input`, some to those of `other`.
std::string Mutate(std::string input, std::string_view other, uint64_t seed);

}  // namespace moe::fuzz

#endif  // TESTS_FUZZ_MUTATE_H_
