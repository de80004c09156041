#pragma once

// Columns of a sheet that hold numbers.

#include <span>
#include <vector>

#include "engine/data/cells.h"
#include "engine/data/photo_sheet.h"

namespace traind {

// The decimal mark of each of `columns`. A cell such as 1,234 is refused unless other cells show what its comma means.
std::vector<char> decimal_marks(const PhotoSheet& sheet, std::span<const size_t> columns,
                                std::span<const ColumnSummary> summaries);

// Refuses a cell that is no number with this mark, or too large for a float. `remedy` ends the first of those messages.
double read_number(std::string_view cell, char mark, std::string_view remedy = "");

// The bits of a float, where -0 has those of 0.
uint32_t word_of(double value);

// Refuses a row in which an unquoted decimal comma may have pushed its digits into a last column that is not read.
void check_commas(const PhotoSheet& sheet, const PhotoSheet::Row& row, std::span<const size_t> columns);

}  // namespace traind
