#pragma once

#include <string>
#include <string_view>

namespace traind::trainctl {

// Writes text as one cell of a CSV. Text that a spreadsheet would run as a formula gets an apostrophe before it, which
// a plain negative number does not. Control codes other than tabs and line breaks are escaped as for a terminal.
std::string csv_cell(std::string_view text);

}  // namespace traind::trainctl
