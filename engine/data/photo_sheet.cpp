#include "engine/data/photo_sheet.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <tuple>

#include "base/error.h"
#include "base/text.h"
#include "base/utf8.h"
#include "engine/data/cells.h"
#include "engine/data/photo_set.h"

namespace traind {
namespace {

constexpr size_t kHeadRows = 64;
constexpr size_t kExamples = 16;
constexpr size_t kMostColumnsTried = 64;
constexpr size_t kMostNamesShown = 12;

// How surely a column's name says that it names photos.
enum class Hint { kPhotos, kNames, kNone };

std::string key_of(std::string_view name) { return fmt::to_string(fmt::join(words_in(name), "")); }

Hint hint_in(std::string_view name) {
  constexpr auto kParts =
      std::to_array<std::string_view>({"image", "img", "photo", "picture", "file", "path", "fname", "name", "id"});
  const std::string key = key_of(name);
  Hint hint = Hint::kNone;
  for (std::string_view rest = key; !rest.empty();) {
    const auto* part = std::ranges::find_if(kParts, [&](std::string_view one) { return rest.starts_with(one); });
    if (part == kParts.end()) return Hint::kNone;
    hint = std::min(hint, *part == "name" || *part == "id" ? Hint::kNames : Hint::kPhotos);
    rest.remove_prefix(part->size());
    if (rest.starts_with('s')) rest.remove_prefix(1);
  }
  return hint;
}

bool is_same_name(std::string_view one, std::string_view other) {
  return one == other || (!key_of(one).empty() && key_of(one) == key_of(other));
}

// Different cells of a column, from the last rows, which are the surest to be data.
template <typename Rows>
std::vector<std::string> examples_in(const Rows& rows, size_t column) {
  std::vector<std::string> examples;
  for (size_t index = rows.size(); index-- > 0 && examples.size() < kExamples;) {
    const std::string_view cell = rows[index][column];
    if (cell.empty() || hint_in(cell) != Hint::kNone || std::ranges::count(examples, cell) > 0) continue;
    examples.emplace_back(cell);
  }
  return examples;
}

// A chat or a README puts these around a table.
bool is_code_fence(const PhotoSheet::Row& row) { return row.cells.size() == 1 && row[0].starts_with("```"); }

bool is_number(std::string_view cell) { return parse_number(cell).has_value(); }

}  // namespace

int64_t PhotoSheet::HeadRow::filled() const { return std::ssize(cells) - std::ranges::count(cells, ""); }

PhotoSheet::PhotoSheet(const ScanRequest& request)
    : text_(request.source.open(request.path)),
      search_(request.source, request.path, request.table.root, request.root_belongs_to) {
  Head head;
  text_.for_each_row([&](const Row& row) {
    if (!is_code_fence(row)) head.push_back({row.number, {row.cells.begin(), row.cells.end()}});
    return head.size() < kHeadRows;
  });
  const bool takes_photos =
      request.inputs.empty() || std::ranges::count(request.inputs, Role::kImage, &Field::role) > 0;
  if (head.size() < 2)
    refuse("it has 0 samples; it needs a header, and a row for each {}", takes_photos ? "photo" : "sample");
  if (!takes_photos) {
    take_plain_header(head);
    return;
  }

  const std::string& given = request.table.image_column;
  std::optional<size_t> header;
  for (size_t index = 0; index < head.size() && !given.empty(); ++index) {
    const auto is_given = [&](const std::string& cell) { return is_same_name(cell, given); };
    if (std::ranges::none_of(head[index].cells, is_given)) continue;
    if (!header || head[index].filled() > 1) header = index;
    if (head[index].filled() > 1) break;  // One with a single cell may be a title.
  }
  const bool is_given = header.has_value();
  if (!is_given) {
    guess_image_column(head);
    header = guess_header(head);
  }
  names_ = head[*header].cells;
  names_.resize(std::max(names_.size(), image_ + 1));
  for (size_t column = 0; column < names_.size(); ++column) {
    if (!names_[column].empty() || (column == image_ && !is_given)) named_ = column + 1;
  }
  // Another set's table may call the column otherwise.
  if (is_given || (!given.empty() && request.root_belongs_to.empty())) image_ = require(given, "data.image_column");
  last_header_row_ = head[*header].number;
  head.erase(head.begin(), head.begin() + *header + 1);
  photos_ = search_.find(examples_in(head, image_));
  if (photos_.rival) {
    refuse("its photos could be those in {} or in {}; set data.root to one of them", finder().folder().string(),
           photos_.rival->string());
  }
  skip_units(head);
}

void PhotoSheet::skip_units(std::span<const HeadRow> rows) {
  bool holds_units = rows.size() > 1 && rows[0][image_].empty();
  for (size_t column = 0; holds_units && column < rows[0].cells.size(); ++column) {
    const std::string_view cell = rows[0][column];
    holds_units = cell.empty() || cell == "-" || (!is_number(cell) && is_number(rows[1][column]));
  }
  if (holds_units) last_header_row_ = rows[0].number;
}

// Titles above the header have one cell.
void PhotoSheet::take_plain_header(const Head& head) {
  auto header = std::ranges::find_if(head, [](const HeadRow& row) { return row.filled() > 1; });
  if (header == head.end()) header = head.begin();
  image_ = kNoColumn;
  names_ = header->cells;
  for (size_t column = 0; column < names_.size(); ++column) {
    if (!names_[column].empty()) named_ = column + 1;
  }
  last_header_row_ = header->number;
  skip_units({header + 1, head.end()});
}

void PhotoSheet::guess_image_column(const Head& head) {
  struct Candidate {
    size_t column;
    Hint hint = Hint::kNone;
    std::vector<std::string> examples;
  };
  std::vector<Candidate> candidates;
  const size_t width = std::ranges::max(head, {}, [](const HeadRow& row) { return row.cells.size(); }).cells.size();
  for (size_t column = 0; column < width; ++column) {
    Candidate one{.column = column, .examples = examples_in(head, column)};
    for (const HeadRow& row : head) one.hint = std::min(one.hint, hint_in(row[column]));
    if (!one.examples.empty()) candidates.push_back(std::move(one));
  }
  const auto has_extensions = [](const Candidate& one) {
    return 2 * std::ranges::count_if(one.examples, has_photo_extension) >= std::ssize(one.examples);
  };
  if (std::ranges::any_of(candidates, has_extensions)) std::erase_if(candidates, std::not_fn(has_extensions));
  std::ranges::sort(candidates, {},
                    [](const Candidate& one) { return std::tuple(one.hint, -std::ssize(one.examples), one.column); });
  candidates.resize(std::min(candidates.size(), kMostColumnsTried));

  const Candidate* best = nullptr;
  const auto last_photo = [](const Candidate& one, const PhotoSearch::Result& result) {
    return result.finder->folder() / result.finder->name_of(one.examples.front());
  };
  for (const Candidate& one : candidates) {
    if (best != nullptr && (one.hint != best->hint || std::ssize(one.examples) < photos_.found)) break;
    const PhotoSearch::Result result = search_.find(one.examples);
    if (2 * result.found < std::ssize(one.examples) || result.found < photos_.found) continue;
    if (result.found == photos_.found) {
      if (last_photo(one, result) == last_photo(*best, photos_)) continue;
      refuse(
          "both column {} and column {} name photos, such as {:?} and {:?}; set data.image_column to the name of one",
          best->column + 1, one.column + 1, best->examples.front(), one.examples.front());
    }
    best = &one;
    photos_ = result;
  }
  // If its photos are missing, the first of them is refused with its row.
  if (best == nullptr && !candidates.empty() && (has_extensions(candidates[0]) || candidates[0].hint != Hint::kNone)) {
    best = candidates.data();
    photos_ = search_.find(best->examples);
  }
  if (best == nullptr) {
    refuse("no column names photos that are in its folder or beside it; set data.image_column and data.root");
  }
  image_ = best->column;
}

size_t PhotoSheet::guess_header(const Head& head) const {
  const auto is_data = [&](const HeadRow& row) {
    const std::string_view cell = row[image_];
    return has_photo_extension(cell) || (!cell.empty() && hint_in(cell) == Hint::kNone && finder().finds(cell));
  };
  // A row whose photo is missing has numbers, or labels that come again.
  const auto looks_like_data = [&](size_t index) {
    for (size_t column = 0; column < head[index].cells.size(); ++column) {
      const std::string_view cell = head[index][column];
      const auto has_it = [&](const HeadRow& row) { return row[column] == cell; };
      if (!cell.empty() && (is_number(cell) || std::any_of(head.begin() + index + 1, head.end(), has_it))) return true;
    }
    return false;
  };
  const size_t first_data = std::ranges::find_if(head, is_data) - head.begin();
  if (first_data == 0) {
    refuse("row {} names the photo {:?}, and the first row must be a header that names the columns", head[0].number,
           head[0][image_]);
  }
  // Of the rows above the data, titles have one cell, and units have none over the photos. A tie goes to the lowest.
  const auto unlikelihood = [&](size_t index) {
    const HeadRow& row = head[index];
    const bool is_like_data = looks_like_data(index);
    return std::tuple(row.filled() < 2, hint_in(row[image_]), is_like_data, row[image_].empty(), -row.filled(),
                      is_like_data ? index : head.size() - index);
  };
  size_t header = 0;
  for (size_t index = 1; index < first_data; ++index) {
    if (unlikelihood(index) < unlikelihood(header)) header = index;
  }
  return header;
}

std::optional<size_t> PhotoSheet::find(std::string_view name) const {
  const bool is_exact = std::ranges::count(names_, name) > 0;
  std::optional<size_t> found;
  for (size_t column = 0; column < names_.size() && !name.empty(); ++column) {
    if (is_exact ? names_[column] != name : !is_same_name(names_[column], name)) continue;
    if (found) refuse("columns {} and {} are both called {:?}; rename one", *found + 1, column + 1, name);
    found = column;
  }
  return found;
}

size_t PhotoSheet::require(std::string_view name, std::string_view subject) const {
  if (const std::optional<size_t> column = find(name)) return *column;
  std::vector<std::string> shown;
  for (const std::string& own : names_) {
    if (valid_utf8(own) != own)
      refuse("it has no column {:?}, and its header is not UTF-8; save it as CSV in UTF-8", name);
    if (!own.empty() && shown.size() < kMostNamesShown) shown.push_back(own);
  }
  refuse("it has no column {:?}, which {} names; did you mean {:?}? Its columns are {:?}{}", name, subject,
         nearest(name, names_), fmt::join(shown, ", "), named_ > kMostNamesShown ? ", ..." : "");
}

std::string PhotoSheet::place(int64_t row, size_t column) const {
  if (names_[column].empty()) return fmt::format("row {}, column {}", row, column + 1);
  return fmt::format("row {}, column {:?}", row, names_[column]);
}

// A comma that should have been quoted moves the cells after it to the right.
void PhotoSheet::check_length(const Row& row) const {
  const bool is_longer = row.cells.size() > names_.size();
  for (size_t column = named_; column < row.cells.size(); ++column) {
    // A spreadsheet pads the header as far as any note beside the table.
    if (row[column].empty() || (!is_longer && (separator() != ',' || !is_number(row[column])))) continue;
    refuse("row {} has {:?} in column {}, and the header names only {}; put quotes around a cell that holds {:?}{}",
           row.number, row[column], column + 1, named_, separator(),
           separator() == ',' ? ", such as a number with a decimal comma or a thousands separator" : "");
  }
}

void PhotoSheet::for_each_row(const std::function<void(const Row&)>& take) const {
  constexpr size_t kLongestTotal = 12;
  text_.for_each_row([&](const Row& row) {
    if (row.number <= last_header_row_ || is_code_fence(row)) return true;
    // Files that were joined have their header again.
    if (std::ranges::equal(row.cells, names_)) return true;
    const std::string_view image = row[image_];
    const std::string_view title = image.empty() ? row[0] : image;
    if (title.size() <= kLongestTotal && !has_photo_extension(title) &&
        is_among(key_of(title), "total totals grandtotal sum average mean") &&
        !(has_image_column() && finder().finds(title))) {
      return true;
    }
    if (has_image_column() && image.empty()) refuse("{} is empty, and must name a photo", place(row.number, image_));
    check_length(row);
    take(row);
    return true;
  });
}

}  // namespace traind
