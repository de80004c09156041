#include "engine/data/number_cells.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "base/error.h"

namespace traind {

std::vector<char> decimal_marks(const PhotoSheet& sheet, std::span<const size_t> columns,
                                std::span<const ColumnSummary> summaries) {
  const auto is_proven = [&](char mark) {
    return std::ranges::any_of(columns, [&](size_t column) { return summaries[column].mark(mark).proofs > 0; });
  };
  const bool has_points = is_proven('.');
  const bool has_commas = is_proven(',');
  std::vector<char> marks;
  for (const size_t column : columns) {
    const ColumnSummary& summary = summaries[column];
    const int64_t points = summary.mark('.').proofs;
    const int64_t commas = summary.mark(',').proofs;
    const char decimal = commas > points || (points == 0 && has_commas && !has_points) ? ',' : '.';
    marks.push_back(decimal);
    // Spreadsheets save semicolons where the point separates thousands, and commas where it does not.
    const bool is_usual = sheet.separator() == ',' || (sheet.separator() != ';' && !summary.has_plain_numbers());
    const bool is_sure = decimal == ',' || points > 0 || (!has_commas && (has_points || is_usual));
    for (const char mark : {'.', ','}) {
      const auto& cell = summary.mark(mark).ambiguous;
      if (!cell || (mark == decimal ? is_sure : summary.mark(mark).separates_thousands)) continue;
      refuse(
          "{}: {:?} could have a decimal {} or a thousands separator; save the table with commas between its cells, "
          "decimal points, and no thousands separators",
          sheet.place(cell->row, column), cell->text, mark == '.' ? "point" : "comma");
    }
  }
  return marks;
}

double read_number(std::string_view cell, char mark, std::string_view remedy) {
  const std::optional<double> value = parse_number(cell, mark);
  if (!value && parse_number(cell)) {
    refuse("{:?} has a decimal {}, unlike other numbers in its column", cell, mark == '.' ? "comma" : "point");
  }
  if (!value) refuse("{:?} is no number{}", cell, remedy);
  if (std::abs(*value) > std::numeric_limits<float>::max()) refuse("{:?} is too large for a float", cell);
  return *value;
}

uint32_t word_of(double value) { return std::bit_cast<uint32_t>(value == 0 ? 0.0F : static_cast<float>(value)); }

void check_commas(const PhotoSheet& sheet, const PhotoSheet::Row& row, std::span<const size_t> columns) {
  const size_t last = sheet.names().size() - 1;
  if (sheet.separator() == ',' && row.cells.size() > last + 1 && parse_number(row[last]) &&
      std::ranges::count(columns, last) == 0) {
    refuse("row {} has more cells than the header; put quotes around a number with a decimal comma", row.number);
  }
}

}  // namespace traind
