// Seeded text to train on when the user brings none: short documents from a
// few sources, of which some are far more frequent than others. A router that
// gives each source its own experts therefore loads them unevenly.

#ifndef TOOLS_TRAINING_SYNTHETIC_TEXT_H_
#define TOOLS_TRAINING_SYNTHETIC_TEXT_H_

#include <cstdint>
#include <string>

namespace moe {

// Which two of the letters before it decide a letter.
enum class Dependence : uint8_t {
  // The nearer one is the token's id, so a hash of it divides the work well.
  kLastTwo,
  // Each source has its own pair among the last four. A router must find out
  // which letters to divide the work by.
  kBySource,
};

// The same bytes on every call and every machine.
std::string SyntheticText(Dependence dependence);

}  // namespace moe

#endif  // TOOLS_TRAINING_SYNTHETIC_TEXT_H_
