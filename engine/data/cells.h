#pragma once

// What the cells of a spreadsheet mean, in the ways that people and programs write them.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace traind {

// Without the white space around it, of which no-break spaces are part.
std::string_view stripped(std::string_view text);

// The same for texts that differ only in case, in spaces, or in how Unicode composes their letters.
std::string folded(std::string_view text);

// A name's runs of letters and of digits, folded: "patientID_2" gives "patient", "id" and "2".
std::vector<std::string> words_in(std::string_view name);

// Whether `word` is among `words`, which have a space between them.
bool is_among(std::string_view word, std::string_view words);

// A finite number whose decimal mark is `mark`, a point or a comma. The other, a space or an apostrophe may separate
// its thousands.
std::optional<double> parse_number(std::string_view cell, char mark);
// With a decimal point if that makes it a number, and else with a comma.
std::optional<double> parse_number(std::string_view cell);

// 1 and 0, TRUE and FALSE, yes and no.
std::optional<bool> parse_flag(std::string_view cell);

// Whether it is what programs write for a value that they lack, such as NaN or #N/A.
bool means_missing(std::string_view cell);

// What the cells of one column have in common.
class ColumnSummary {
 public:
  // A few cells of another kind do not change it, so that they can be refused.
  enum class Kind { kEmpty, kFlags, kNumbers, kText };

  struct Cell {
    int64_t row;
    std::string text;
  };

  // What the column tells of the point, or of the comma.
  struct Mark {
    // The cells that are numbers only if it is the decimal mark.
    int64_t proofs = 0;
    // Whether a cell is a number only if it separates thousands.
    bool separates_thousands = false;
    // The first cell in which it could be either, as in 1,234.
    std::optional<Cell> ambiguous;
    // Whether a cell is no whole number if it is the decimal mark.
    bool gives_fraction = false;
  };

  void add(int64_t row, std::string_view cell);

  Kind kind() const;
  const Mark& mark(char which) const { return which == '.' ? point_ : comma_; }
  bool is_constant() const { return !varies_ && filled_ > 1; }
  // Whether it holds each whole number of a range once, as the numbers of the rows do.
  bool counts_rows() const;
  // Whether some of its numbers have neither a point nor a comma.
  bool has_plain_numbers() const { return has_plain_numbers_; }
  // Whether every cell is a word such as "train" or "test".
  bool names_splits() const { return filled_ > 0 && splits_ == filled_; }
  bool names_photos() const { return 2 * photos_ > filled_; }

  int64_t numbers() const { return numbers_; }
  // The cells that are neither empty nor numbers.
  int64_t words() const { return filled_ - numbers_; }
  const std::optional<Cell>& first_word() const { return first_word_; }

 private:
  bool add_number(int64_t row, std::string_view cell);

  int64_t filled_ = 0;
  int64_t numbers_ = 0;
  // Those numbers that are 0 or 1.
  int64_t bits_ = 0;
  // Words that are flags, numbers with a unit, missing values, splits or names of photos.
  int64_t flags_ = 0;
  int64_t quantities_ = 0;
  int64_t missing_ = 0;
  int64_t splits_ = 0;
  int64_t photos_ = 0;
  double least_ = 0;
  double most_ = 0;
  double sum_ = 0;
  bool has_plain_numbers_ = false;
  std::string first_;
  bool varies_ = false;
  std::optional<Cell> first_word_;
  Mark point_;
  Mark comma_;
};

}  // namespace traind
