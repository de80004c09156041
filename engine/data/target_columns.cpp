#include "engine/data/target_columns.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/utf8.h"
#include "engine/data/number_cells.h"

namespace traind {
namespace {

using Kind = ColumnSummary::Kind;

constexpr size_t kMostNamesShown = 8;

bool holds_split(std::string_view name, const ColumnSummary& summary) {
  const std::vector<std::string> words = words_in(name);
  if (summary.names_splits()) return true;
  if (words.size() == 2 && is_among(words[0], "is in for use") &&
      is_among(words[1], "train training val valid validation test")) {
    return true;
  }
  if (words.empty() || !is_among(words.back(), "split fold kfold subset partition validation")) return false;
  // A "tissue fold" or a "skin split" is something that a photo shows.
  return words.size() == 1 || summary.kind() == Kind::kText || is_among(words.back(), "kfold subset validation") ||
         is_among(words[words.size() - 2],
                  "k cv data dataset train training val valid validation test strat "
                  "stratified group random official") ||
         parse_number(words[words.size() - 2]);
}

bool has_word(std::string_view name, std::string_view list) {
  return std::ranges::any_of(words_in(name), [&](const std::string& word) { return is_among(word, list); });
}

bool has_fractions(const ColumnSummary& summary) {
  return summary.kind() == Kind::kNumbers && (summary.mark('.').gives_fraction || summary.mark(',').gives_fraction);
}

// Words, and not numbers with a unit or in a form that is not understood.
bool is_prose(const ColumnSummary& summary) {
  const auto& word = summary.first_word();
  return summary.kind() == Kind::kText && summary.numbers() == 0 && word &&
         word->text.find_first_of("0123456789") == std::string::npos;
}

}  // namespace

bool is_bookkeeping(std::string_view name, const ColumnSummary& summary) {
  const std::vector<std::string> words = words_in(name);
  if (name.empty() || summary.kind() == Kind::kEmpty || summary.names_photos() || holds_split(name, summary))
    return true;
  if (words.empty()) return summary.counts_rows();  // Such as "#".
  if (words.front() == "unnamed") return true;      // What pandas calls its index once it has read it back.
  // A tag may have any name, such as "date".
  if (summary.kind() == Kind::kFlags || has_word(name, "label labels class classes category target")) return false;
  if (summary.counts_rows() && is_among(words.back(), "n no nr num number row line serial sample")) return true;
  return is_among(words.back(),
                  "id ids uid uuid guid patientid imageid idx patient subject participant session "
                  "date timestamp url path file filename source license licence author annotator "
                  "note notes comment comments remark remarks") ||
         (words.size() == 1 && is_among(words.front(), "index group"));
}

TargetColumns::TargetColumns(const ScanRequest& request, const PhotoSheet& sheet, Summaries summaries,
                             std::span<const size_t> others)
    : sheet_(sheet),
      separator_(request.table.label_separator),
      field_(request.target),
      are_given_(!request.table.target_columns.empty()) {
  for (const std::string& name : request.table.target_columns) {
    const size_t column = sheet.require(name, "data.target_columns");
    if (column == sheet.image_column()) refuse("data.target_columns names {:?}, which holds the photos", name);
    if (std::ranges::count(columns_, column) > 0) refuse("data.target_columns names {:?} twice", name);
    columns_.push_back(column);
  }
  if (!are_given_) find_columns(summaries, others);
  const bool may_ignore_split = request.root_belongs_to.empty() && !request.table.follows_split;
  for (size_t column = 0; column < summaries.size() && may_ignore_split; ++column) {
    const std::string& name = sheet.names()[column];
    if (column == sheet.image_column() || std::ranges::count(others, column) > 0 ||
        std::ranges::count(columns_, column) > 0)
      continue;
    if (holds_split(name, summaries[column]) && !summaries[column].is_constant()) {
      warnings_.push_back(fmt::format(
          "the column {:?} does not decide the split; one that says train, val or test does, unless the job chooses "
          "what to validate on",
          name));
    }
  }
  for (const std::string& name : names()) {
    if (valid_utf8(name) != name) refuse("its header is not UTF-8; save it as CSV in UTF-8");
    sheet.find(name);  // Refuses one that comes twice.
  }

  if (!separator_.empty() && field_.empty()) field_ = fields::kTags;
  if (!separator_.empty() && field_ != fields::kTags) {
    refuse("data.label_separator gives {}, and the job needs {}", describe_target(fields::kTags),
           describe_target(field_));
  }
  if (field_.empty()) choose_field(summaries);
  const auto holds_flags = [&](size_t column) { return summaries[column].kind() == Kind::kFlags; };
  const bool are_flags = std::ranges::all_of(columns_, holds_flags);
  if (columns_.size() > 1 && (!separator_.empty() || (field_ == fields::kLabel && !are_flags))) {
    refuse("the labels could be in any of the columns {}; set data.target_columns to one of them", listed(columns_));
  }
  const bool is_one_tag =
      request.classes.empty() ? are_flags : request.classes.size() == 1 && sheet.find(request.classes[0]);
  hold_labels_ = columns_.size() == 1 && field_ != fields::kValues &&
                 (field_ == fields::kLabel || !separator_.empty() || !is_one_tag);
  if (hold_labels_) {
    // One word among numbers is a slip, and no class.
    const ColumnSummary& summary = summaries[columns_[0]];
    constexpr int64_t kLeastNumbers = 4;
    if (separator_.empty() && summary.words() == 1 && summary.numbers() >= kLeastNumbers && request.classes.empty()) {
      check_numbers(columns_[0], summary, "");
    }
    return;
  }

  output_names_ = request.classes.empty() ? names() : request.classes;
  if (!request.classes.empty()) {
    columns_.clear();
    for (const std::string& name : request.classes) columns_.push_back(sheet.require(name, "the training set"));
  }
  if (field_ == fields::kValues) decimal_marks_ = decimal_marks(sheet_, columns_, summaries);
}

std::vector<std::string> TargetColumns::names() const {
  std::vector<std::string> all;
  all.reserve(columns_.size());
  for (const size_t column : columns_) all.push_back(sheet_.names()[column]);
  return all;
}

std::string TargetColumns::listed(std::span<const size_t> columns) const {
  std::vector<std::string> shown;
  for (const size_t column : columns.first(std::min(columns.size(), kMostNamesShown))) {
    shown.push_back(sheet_.names()[column]);
  }
  return fmt::format("{:?}{}", fmt::join(shown, ", "), columns.size() > shown.size() ? ", ..." : "");
}

void TargetColumns::find_columns(Summaries summaries, std::span<const size_t> others) {
  std::vector<size_t> left_out;
  std::set<std::string> last_words;
  for (size_t column = 0; column < summaries.size(); ++column) {
    const std::string& name = sheet_.names()[column];
    if (column == sheet_.image_column() || std::ranges::count(others, column) > 0) continue;
    if (!is_bookkeeping(name, summaries[column])) {
      columns_.push_back(column);
      if (const std::vector<std::string> words = words_in(name); !words.empty()) last_words.insert(words.back());
    } else if (!name.empty() && !holds_split(name, summaries[column])) {
      left_out.push_back(column);
    }
  }
  // The same word in every row is a remark, unless it is the only label.
  const auto is_remark = [&](size_t column) {
    return summaries[column].kind() == Kind::kText && summaries[column].is_constant();
  };
  if (!std::ranges::all_of(columns_, is_remark)) {
    std::ranges::copy_if(columns_, std::back_inserter(left_out), is_remark);
    std::erase_if(columns_, is_remark);
  }
  // Beside columns that the task can learn, those that it cannot are remarks too.
  const auto is_unfit = [&](size_t column) {
    return field_ == fields::kValues ? is_prose(summaries[column])
                                     : field_ == fields::kLabel && has_fractions(summaries[column]);
  };
  if (!std::ranges::all_of(columns_, is_unfit)) {
    std::ranges::copy_if(columns_, std::back_inserter(left_out), is_unfit);
    std::erase_if(columns_, is_unfit);
  }
  // With nothing else to learn, a column such as "breed_id" or "author" holds the classes.
  if (columns_.empty() && left_out.size() == 1) {
    const std::string& name = sheet_.names()[left_out[0]];
    const ColumnSummary& summary = summaries[left_out[0]];
    if ((summary.kind() == Kind::kText || field_ == fields::kLabel) && !summary.names_photos() &&
        has_word(name, "id group subject source author") && !has_word(name, "patient participant session image")) {
      std::swap(columns_, left_out);
    }
  }
  if (columns_.empty()) {
    if (left_out.empty() && !sheet_.has_image_column())
      refuse("it has no column of targets beside those of its inputs");
    if (left_out.empty()) refuse("it has no column of targets beside {:?}", sheet_.names()[sheet_.image_column()]);
    refuse("none of its columns looks like a target; if one of {} is, name it in data.target_columns",
           listed(left_out));
  }
  if (!left_out.empty()) {
    warnings_.push_back(fmt::format("the model learns {}, and not {}; data.target_columns chooses otherwise",
                                    listed(columns_), listed(left_out)));
  }
  const auto counts_rows = [&](size_t column) { return summaries[column].counts_rows(); };
  if (const auto counter = std::ranges::find_if(columns_, counts_rows);
      counter != columns_.end() && columns_.size() > 1) {
    refuse(
        "the column {:?} may only number the rows; set data.target_columns to those of {} that the model is to learn",
        sheet_.names()[*counter], listed(columns_));
  }
  if (last_words.contains("width") && last_words.contains("height")) {
    refuse(
        "its width and height may be those of the photos; set data.target_columns to those of {} that the model is "
        "to learn",
        listed(columns_));
  }
}

void TargetColumns::choose_field(Summaries summaries) {
  const auto count = [&](Kind kind) -> size_t {
    return std::ranges::count(columns_, kind, [&](size_t column) { return summaries[column].kind(); });
  };
  const ColumnSummary& first = summaries[columns_[0]];
  if (columns_.size() == 1 && first.kind() != Kind::kNumbers && first.words() >= first.numbers()) {
    field_ = fields::kLabel;
    return;
  }
  if (columns_.size() > 1 && count(Kind::kFlags) + count(Kind::kEmpty) == columns_.size()) {
    field_ = fields::kTags;
    return;
  }
  const auto holds_words = [&](size_t column) {
    return summaries[column].kind() != Kind::kNumbers && summaries[column].words() > summaries[column].numbers();
  };
  const auto refuse_mixed = [&] {
    refuse("the columns {} hold different things, or several hold text; set data.target_columns to {}",
           listed(columns_), "one column of labels, or to columns that all hold numbers or flags");
  };
  if (std::ranges::any_of(columns_, holds_words)) refuse_mixed();
  for (const size_t column : columns_) {
    check_numbers(column, summaries[column],
                  columns_.size() == 1 ? R"(; if the column holds classes, set task to "classify", and if it holds )"
                                         "lists of them, data.label_separator"
                                       : "");
  }
  decimal_marks_ = decimal_marks(sheet_, columns_, summaries);
  if (columns_.size() == 1 && decimal_marks_[0] == ',' && has_word(names()[0], "tags labels classes categories")) {
    refuse(R"(the commas in the column {} could be decimal, or separate labels; set task to "regress", or )"
           R"(data.label_separator to ",")",
           listed(columns_));
  }
  size_t fractions = 0;
  for (size_t position = 0; position < columns_.size(); ++position) {
    fractions += summaries[columns_[position]].mark(decimal_marks_[position]).gives_fraction ? 1 : 0;
  }
  if (fractions == 0) {
    refuse(
        R"({} whole numbers, which could be classes or values; set task to "regress" for values, or to "classify"{})",
        fmt::format(fmt::runtime(columns_.size() == 1 ? "the column {} holds" : "the columns {} hold"),
                    listed(columns_)),
        columns_.size() == 1 ? " for classes" : " with one of them in data.target_columns");
  }
  if (fractions < columns_.size() && !are_given_) {
    refuse(
        R"(of the columns {}, some hold fractions and some whole numbers; set data.target_columns to those that the )"
        R"(model is to learn, or task to "regress" for all of them)",
        listed(columns_));
  }
  field_ = fields::kValues;
}

void TargetColumns::check_numbers(size_t column, const ColumnSummary& summary, std::string_view remedy) const {
  if (const auto& word = summary.first_word()) {
    refuse("{}: {:?} is no number{}", sheet_.place(word->row, column), word->text, remedy);
  }
}

void TargetColumns::read_cell(size_t position, std::string_view cell, int64_t row, LabelNames& labels,
                              std::vector<uint32_t>& words) const {
  if (!separator_.empty()) {
    for (const std::string_view label : split_labels(cell, separator_)) words.push_back(labels.add(label, row));
    return;
  }
  if (cell.empty()) refuse("the cell is empty; fill it in, or remove the row");
  if (hold_labels_) return words.push_back(labels.add(cell, row));
  const auto remedy = [&] {
    return are_given_ || columns_.size() == 1 ? ""
                                              : "; to leave the column out, name the others in data.target_columns";
  };
  if (field_ != fields::kValues) {
    const std::optional<bool> flag = parse_flag(cell);
    if (!flag) refuse("{:?} is neither 0 nor 1{}", cell, remedy());
    if (*flag) words.push_back(position);
    return;
  }
  words.push_back(word_of(read_number(cell, decimal_marks_[position], remedy())));
}

void TargetColumns::read(const PhotoSheet::Row& row, LabelNames& labels, std::vector<uint32_t>& words) const {
  if (field_ == fields::kValues) check_commas(sheet_, row, columns_);
  for (size_t position = 0; position < columns_.size(); ++position) {
    try {
      read_cell(position, row[columns_[position]], row.number, labels, words);
    } catch (const Error& error) {
      refuse("{}: {}", sheet_.place(row.number, columns_[position]), error.what());
    }
  }
  if (field_ == fields::kLabel && words.size() != 1) {
    refuse(R"(row {} marks {} of the columns {}, and a photo has one class; if it may have any number, set task to )"
           R"("multilabel")",
           row.number, words.size(), listed(columns_));
  }
}

LabelNames::Classes TargetColumns::classes_of(const LabelNames& labels, const ScanRequest& request,
                                              int64_t rows) const {
  if (!request.classes.empty()) {
    try {
      return labels.match_classes(request.classes);
    } catch (const Error& error) {
      if (!request.has_checkpoint) throw;
      fail(ErrorCode::kFailedPrecondition,
           "the data has changed since the checkpoint: {}; put it back, or submit a new job", error.what());
    }
  }
  // The names of classes often share words, so spaces are more suspect between tags.
  if (separator_.empty() && request.target != fields::kLabel) {
    const bool are_tags = field_ == fields::kTags || has_word(names()[0], "tags keywords");
    if (const auto list = labels.find_list(";|,/+& ", are_tags ? "/+&" : "/+& ")) {
      refuse("{}: {:?} looks like several labels; set data.label_separator to \"{}\", or if it is one, {}",
             sheet_.place(list->row, columns_[0]), list->text, list->separator,
             field_ == fields::kTags ? "to something that no label holds" : R"(set task to "classify")");
    }
  }
  LabelNames::Classes classes = labels.find_classes(!request.target.empty());
  if (classes.names.empty()) refuse("the column {} has no labels", listed(columns_));
  constexpr int64_t kLeastRows = 8;
  if (!are_given_ && separator_.empty() && rows >= kLeastRows && 10 * std::ssize(classes.names) > 9 * rows) {
    refuse(
        "the column {} has {} different values in {} rows, as names or ids have; if they are classes, name it in "
        "data.target_columns",
        listed(columns_), classes.names.size(), rows);
  }
  return classes;
}

}  // namespace traind
