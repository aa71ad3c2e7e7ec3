// A comparison as one HTML page, which loads nothing and runs no script.

#ifndef TOOLS_TRAINING_REPORT_H_
#define TOOLS_TRAINING_REPORT_H_

#include <string>

#include "tools/training/comparison.h"

namespace moe {

std::string ReportPage(const Comparison& comparison);

}  // namespace moe

#endif  // TOOLS_TRAINING_REPORT_H_
