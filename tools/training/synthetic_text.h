// Seeded text to train on when the user brings none: short documents from a
// few sources, of which some are far more frequent than others. A router that
// gives each source its own experts therefore loads them unevenly.

#ifndef TOOLS_TRAINING_SYNTHETIC_TEXT_H_
#define TOOLS_TRAINING_SYNTHETIC_TEXT_H_

#include <string>

namespace moe {

// The same bytes on every call and every machine.
std::string SyntheticText();

}  // namespace moe

#endif  // TOOLS_TRAINING_SYNTHETIC_TEXT_H_
