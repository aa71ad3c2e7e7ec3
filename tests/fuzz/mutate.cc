#include "tests/fuzz/mutate.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <string>
#include <string_view>

#include "moe/base/random.h"

namespace moe::fuzz {
namespace {

// clang-format off
constexpr std::string_view kValues[] = {
    "0", "1", "2", "3", "4", "7", "8", "16", "31", "32", "33", "64", "128", "-1",
    "262144", "1048576", "2147483647", "2147483648", "4294967296",
    "72057594037927936", "9223372036854775807", "18446744073709551615",
    "0.5", "1e-45", "3e38", "1e308", "NaN", "-Infinity", "null", "true", "false",
    "\"\"", "\"x\"", "[]", "[1]", "[0,[]]", "{}", "{\"0\":{}}"};
// clang-format on

constexpr std::string_view kDigits = "0123456789";
constexpr std::string_view kWord =
    "0123456789_abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";

struct Piece {
  size_t first;
  size_t length;
};

// The next run of `letters` that goes on past `at`; empty if there is none.
Piece RunAt(std::string_view text, size_t at, std::string_view letters) {
  at = text.find_first_of(letters, at);
  if (at == std::string_view::npos) return {text.size(), 0};
  const size_t first = text.find_last_not_of(letters, at) + 1;
  return {first,
          std::min(text.find_first_not_of(letters, at), text.size()) - first};
}

// With its newline.
Piece LineAt(std::string_view text, size_t at) {
  const size_t first = at == 0 ? 0 : text.rfind('\n', at - 1) + 1;
  return {first, std::min(text.find('\n', at), text.size()) + 1 - first};
}

// What follows the next colon, if that is a plain value.
Piece ValueAt(std::string_view text, size_t at) {
  at = text.find(':', at);
  if (at == std::string_view::npos) return {text.size(), 0};
  return {at + 1, text.find_first_of(",}\n", at) - at - 1};
}

void MutateOnce(std::string& input, std::string_view other, RandomKey key) {
  const size_t here = key.Bits(0) % (input.size() + 1);
  const size_t there = key.Bits(1) % (other.size() + 1);
  const std::string_view value = kValues[key.Bits(2) % std::size(kValues)];
  const auto replace = [&](Piece piece, std::string_view with) {
    input.replace(piece.first, piece.length, with);
  };
  const auto of_other = [&](Piece piece) {
    return other.substr(piece.first, piece.length);
  };
  switch (key.Bits(3) % 8) {
    case 0:
      return replace(RunAt(input, here, kDigits), value);
    case 1:
    case 2:
      return replace(ValueAt(input, here), value);
    case 3:
      return replace(RunAt(input, here, kWord),
                     of_other(RunAt(other, there, kWord)));
    case 4:
      return replace(LineAt(input, here), "");
    case 5:
    case 6:
      return replace({LineAt(input, here).first, 0},
                     of_other(LineAt(other, there)));
    default:
      return replace({here, 1}, std::string(1, static_cast<char>(key.Bits(4))));
  }
}

}  // namespace

std::string Mutate(std::string input, std::string_view other, uint64_t seed) {
  const RandomKey key(seed);
  for (uint64_t i = 0; i <= key.Bits(0) % 4 / 2; ++i)
    MutateOnce(input, other, key.Split(i + 1));
  return input;
}

}  // namespace moe::fuzz
