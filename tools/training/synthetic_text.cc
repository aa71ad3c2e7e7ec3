#include "tools/training/synthetic_text.h"

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "moe/base/random.h"

namespace moe {
namespace {

constexpr size_t kBytes = 4 << 20;
constexpr int kDocumentBytes = 128;
constexpr int kBitsPerLetter = 4;
constexpr uint64_t kLettersPerSource = 1 << kBitsPerLetter;
constexpr std::array kSourceShares = {0.40F, 0.20F, 0.13F, 0.10F,
                                      0.07F, 0.05F, 0.03F, 0.02F};
// Any two letters are followed by one of three, with these odds.
constexpr std::array kSuccessorShares = {0.6F, 0.3F, 0.1F};

template <size_t kChoices>
uint64_t Draw(const std::array<float, kChoices>& shares, float uniform) {
  for (size_t i = 0; i + 1 < kChoices; ++i) {
    uniform -= shares[i];
    if (uniform < 0) return i;
  }
  return kChoices - 1;
}

// How far back each source's two letters lie, from 0: every possible pair.
constexpr std::array<std::array<int, 2>, 6> kPlaces = {
    {{1, 2}, {2, 3}, {0, 1}, {1, 3}, {0, 2}, {0, 3}}};

// Each source is a Markov chain, over letters of its own.
void AppendDocument(RandomKey key, Dependence dependence, std::string& text) {
  const uint64_t source = Draw(kSourceShares, key.Split("source").Uniform(0));
  const RandomKey rules = RandomKey().Split("rules").Split(source);
  const auto [near, far] = dependence == Dependence::kLastTwo
                               ? std::array{0, 1}
                               : kPlaces[source % kPlaces.size()];
  uint64_t history = key.Split("start").Bits(0);
  const auto letter_at = [&](int back) {
    return (history >> kBitsPerLetter * back) % kLettersPerSource;
  };
  for (int i = 0; i < kDocumentBytes; ++i) {
    const uint64_t pair = letter_at(far) * kLettersPerSource + letter_at(near);
    const uint64_t letter =
        rules.Split(pair).Bits(Draw(kSuccessorShares, key.Uniform(i))) %
        kLettersPerSource;
    text.push_back(static_cast<char>(source * kLettersPerSource + letter));
    history = history * kLettersPerSource + letter;
  }
}

}  // namespace

std::string SyntheticText(Dependence dependence) {
  const RandomKey documents = RandomKey().Split("documents");
  std::string text;
  text.reserve(kBytes);
  while (text.size() < kBytes)
    AppendDocument(documents.Split(text.size()), dependence, text);
  return text;
}

}  // namespace moe
