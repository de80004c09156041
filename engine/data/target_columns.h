#pragma once

#include <span>
#include <string>
#include <vector>

#include "engine/data/cells.h"
#include "engine/data/label_names.h"
#include "engine/data/photo_sheet.h"

namespace traind {

// Whether the column keeps track of the rows, and says nothing that a photo shows.
bool is_bookkeeping(std::string_view name, const ColumnSummary& summary);

// The columns of a sheet that a model learns, and what they mean: a class, tags or values. What the request leaves open
// follows from the columns' contents, or is refused. `sheet` must outlive this.
class TargetColumns {
 public:
  // `summaries` has one for each of the sheet's columns. `others` are those of the groups and the inputs.
  TargetColumns(const ScanRequest& request, const PhotoSheet& sheet, std::span<const ColumnSummary> summaries,
                std::span<const size_t> others);

  // A name in `fields`.
  std::string_view field() const { return field_; }
  std::vector<std::string> names() const;
  // Whether there is one column, whose cells name classes or tags. Otherwise each column is one of the model's outputs.
  bool hold_labels() const { return hold_labels_; }
  // Empty if the columns hold labels.
  const std::vector<std::string>& output_names() const { return output_names_; }
  const std::vector<std::string>& warnings() const { return warnings_; }

  // Appends a row's targets: the numbers that `labels` gives their spellings, the positions of the columns that are
  // flagged, or the bits of each value as a float. Refuses a cell that does not fit, with its row and column.
  void read(const PhotoSheet::Row& row, LabelNames& labels, std::vector<uint32_t>& words) const;

  // The classes that the labels of all `rows` rows stand for.
  LabelNames::Classes classes_of(const LabelNames& labels, const ScanRequest& request, int64_t rows) const;

 private:
  using Summaries = std::span<const ColumnSummary>;

  void find_columns(Summaries summaries, std::span<const size_t> others);
  void choose_field(Summaries summaries);
  void check_numbers(size_t column, const ColumnSummary& summary, std::string_view remedy) const;
  void read_cell(size_t position, std::string_view cell, int64_t row, LabelNames& labels,
                 std::vector<uint32_t>& words) const;
  std::string listed(std::span<const size_t> columns) const;

  const PhotoSheet& sheet_;
  std::string separator_;
  std::string_view field_;
  std::vector<size_t> columns_;
  // Whether the request named them.
  bool are_given_ = false;
  bool hold_labels_ = false;
  // For each of the columns, if they hold values.
  std::vector<char> decimal_marks_;
  std::vector<std::string> output_names_;
  std::vector<std::string> warnings_;
};

}  // namespace traind
