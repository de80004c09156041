#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/data/delimited_text.h"
#include "engine/data/format.h"
#include "engine/data/photo_finder.h"

namespace traind {

// A spreadsheet whose rows each name a photo. Finds its header, the column of the photos and their folder, as far as
// the request does not give them. Its refusals do not name the file. The request's source must outlive this.
// For a request whose inputs take no photo, the rows need name none.
class PhotoSheet {
 public:
  using Row = DelimitedText::Row;

  explicit PhotoSheet(const ScanRequest& request);

  char separator() const { return text_.separator(); }
  // The header's cells. Some may be empty.
  const std::vector<std::string>& names() const { return names_; }
  // The column of this name, or of one that differs only in case, spaces or punctuation. Refuses one that comes twice.
  std::optional<size_t> find(std::string_view name) const;
  // Also refuses one that is not there. `subject` says who asks for it.
  size_t require(std::string_view name, std::string_view subject) const;
  // For messages, such as: row 7, column "age".
  std::string place(int64_t row, size_t column) const;

  bool has_image_column() const { return image_ != kNoColumn; }
  // Without one, this is no column's number, and there is no finder.
  size_t image_column() const { return image_; }
  PhotoFinder& finder() const { return *photos_.finder; }
  // Whether any of the first rows' photos is there.
  bool has_photos() const { return photos_.found > 0; }
  int64_t bytes() const { return search_.bytes(); }

  // Gives the rows of data, which are not those of titles, units or totals. Refuses one that names no photo, or whose
  // cells may have slipped into other columns.
  void for_each_row(const std::function<void(const Row&)>& take) const;

 private:
  struct HeadRow {
    int64_t number;
    std::vector<std::string> cells;

    std::string_view operator[](size_t column) const {
      return column < cells.size() ? std::string_view(cells[column]) : "";
    }
    int64_t filled() const;
  };
  using Head = std::vector<HeadRow>;

  static constexpr size_t kNoColumn = SIZE_MAX;

  void take_plain_header(const Head& head);
  // Takes the rows below the header.
  void skip_units(std::span<const HeadRow> rows);
  void guess_image_column(const Head& head);
  size_t guess_header(const Head& head) const;
  void check_length(const Row& row) const;

  DelimitedText text_;
  PhotoSearch search_;
  PhotoSearch::Result photos_;
  size_t image_ = 0;
  std::vector<std::string> names_;
  // The columns up to the last that has a name.
  size_t named_ = 0;
  // The header's, or that of the units below it.
  int64_t last_header_row_ = 0;
};

}  // namespace traind
