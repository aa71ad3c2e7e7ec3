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
constexpr uint64_t kLettersPerSource = 16;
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

// Each source is a Markov chain of order two, over letters of its own.
void AppendDocument(RandomKey key, std::string& text) {
  const uint64_t source = Draw(kSourceShares, key.Split("source").Uniform(0));
  const RandomKey rules = RandomKey().Split("rules").Split(source);
  uint64_t pair = key.Split("start").Bits(0);
  for (int i = 0; i < kDocumentBytes; ++i) {
    pair %= kLettersPerSource * kLettersPerSource;
    const uint64_t letter =
        rules.Split(pair).Bits(Draw(kSuccessorShares, key.Uniform(i))) %
        kLettersPerSource;
    text.push_back(static_cast<char>(source * kLettersPerSource + letter));
    pair = pair * kLettersPerSource + letter;
  }
}

}  // namespace

std::string SyntheticText() {
  const RandomKey documents = RandomKey().Split("documents");
  std::string text;
  text.reserve(kBytes);
  while (text.size() < kBytes)
    AppendDocument(documents.Split(text.size()), text);
  return text;
}

}  // namespace moe
