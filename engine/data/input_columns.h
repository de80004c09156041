#pragma once

#include <span>
#include <vector>

#include "engine/data/cells.h"
#include "engine/data/photo_sheet.h"

namespace traind {

// The columns of a sheet that feed a graph's inputs, but for its photo. An input takes the columns that the request
// gives it, else the one of its name. If one input is left, it takes the columns of numbers that are left, provided
// that they are as many as it needs. `sheet` must outlive this.
class InputColumns {
 public:
  // `summaries` has one for each of the sheet's columns. `group` is the column of the groups, if there is one.
  InputColumns(const ScanRequest& request, const PhotoSheet& sheet, std::span<const ColumnSummary> summaries,
               std::optional<size_t> group);

  // One sample's, each under its input's input_field().
  const std::vector<Field>& fields() const { return fields_; }
  // Those of all the fields, in order.
  const std::vector<size_t>& columns() const { return columns_; }
  // The names of each input's columns.
  const std::map<std::string, std::vector<std::string>>& names() const { return names_; }
  const std::vector<std::string>& warnings() const { return warnings_; }

  // Appends a word for each column. Refuses a cell that does not fit its input, with its row and column.
  void read(const PhotoSheet::Row& row, std::vector<uint32_t>& words) const;

 private:
  std::vector<size_t> columns_left(const ScanRequest& request, std::span<const ColumnSummary> summaries,
                                   std::vector<size_t> taken) const;
  void add(const Field& input, const std::vector<size_t>& columns);

  const PhotoSheet& sheet_;
  std::vector<Field> fields_;
  std::vector<size_t> columns_;
  // For each of the columns.
  std::vector<DType> types_;
  std::vector<char> decimal_marks_;
  std::map<std::string, std::vector<std::string>> names_;
  std::vector<std::string> warnings_;
};

// Fills those of `fields` that the sample has, from the words that InputColumns::read gave.
void store_inputs(std::span<const Field> fields, std::span<const uint32_t> words, const Sample& sample);

}  // namespace traind
