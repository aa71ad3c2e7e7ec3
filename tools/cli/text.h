// Pieces of the text that subcommands print.

#ifndef TOOLS_CLI_TEXT_H_
#define TOOLS_CLI_TEXT_H_

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace moe::cli {

// Such as "1,234,567".
std::string CountText(int64_t count);

// With control characters escaped, so that text from a file stays on its line.
std::string Printable(std::string_view text);

// An indented `term`, then `meaning` from `column` on, wrapped to 80 columns.
std::string Definition(std::string_view term, std::string_view meaning,
                       int column);

// Indented, and wrapped likewise.
std::string Paragraph(std::string_view text);

// A bar for each expert, then a line with the largest load over the mean. With
// many experts a bar stands for several neighbours.
std::string LoadChart(std::span<const int64_t> load);

}  // namespace moe::cli

#endif  // TOOLS_CLI_TEXT_H_
