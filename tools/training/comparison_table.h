// A comparison as a table and as JSON. The terminal and the report show the
// same cells and the same notes.

#ifndef TOOLS_TRAINING_COMPARISON_TABLE_H_
#define TOOLS_TRAINING_COMPARISON_TABLE_H_

#include <string>
#include <vector>

#include "json/value.h"
#include "tools/training/comparison.h"

namespace moe {

// One sentence on the data and the budget.
std::string DescribeBudget(const Comparison& comparison);

// The headings, then a row for each outcome.
std::vector<std::vector<std::string>> TableCells(const Comparison& comparison);

// Sentences on the candidates that look ahead or failed, and on the noise.
std::vector<std::string> TableNotes(const Comparison& comparison);

Json::Value ToJson(const Comparison& comparison, const Outcome& outcome);

}  // namespace moe

#endif  // TOOLS_TRAINING_COMPARISON_TABLE_H_
