#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

#include "base/file.h"
#include "engine/data/fingerprints.h"

namespace traind {

// A CSV or TSV file, as spreadsheets save it. It is read a block at a time, so a long one takes no more memory.
// With a byte order mark it may be UTF-16. Otherwise its bytes are given as they are.
class DelimitedText {
 public:
  struct Row {
    // As a spreadsheet numbers it: from 1, with empty rows, and with a cell of several lines in one row.
    int64_t number;
    // Without their quotes and the spaces around them.
    std::span<const std::string_view> cells;

    // Empty past the row's end.
    std::string_view operator[](size_t column) const { return column < cells.size() ? cells[column] : ""; }
  };
  // Returns whether it wants more rows. The row is valid only during the call.
  using Take = std::function<bool(const Row&)>;

  // Finds the separator: the one that a first line such as "sep=;" names, or that gives most rows the same length.
  explicit DelimitedText(File file);

  char separator() const { return separator_; }
  // Leaves out the rows that have only empty cells. Refuses a quote that is not closed, and a file that is not text.
  void for_each_row(const Take& take) const { parse(separator_, take); }

 private:
  void for_each_block(const std::function<bool(std::string_view)>& take) const;
  void parse(char separator, const Take& take) const;
  int count_even_rows(char separator) const;

  File file_;
  Stamp stamp_;
  char separator_ = ',';
  // Those of the line that names the separator.
  size_t skipped_bytes_ = 0;
};

}  // namespace traind
