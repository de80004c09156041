#include "engine/data/input_columns.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/error.h"
#include "base/utf8.h"
#include "engine/data/number_cells.h"
#include "engine/data/target_columns.h"

namespace traind {
namespace {

uint32_t read_cell(std::string_view cell, DType type, char mark) {
  if (cell.empty()) refuse("the cell is empty; fill it in, or remove the row");
  const std::optional<bool> flag = parse_flag(cell);
  if (type == DType::kU8 && !flag) refuse("{:?} is neither 0 nor 1, and its input takes booleans", cell);
  const bool is_flag = flag && (type == DType::kU8 || !parse_number(cell));
  const double value = is_flag ? static_cast<double>(*flag) : read_number(cell, mark);
  if (is_float(type)) return word_of(value);
  if (value != std::floor(value) || value < INT32_MIN || value > INT32_MAX) {
    refuse("{:?} is no integer that fits 32 bits, which its input takes", cell);
  }
  return std::bit_cast<uint32_t>(static_cast<int32_t>(value));
}

// Empty if neither the request nor a column's name says.
std::vector<size_t> named_columns(const ScanRequest& request, const PhotoSheet& sheet, const Field& input) {
  std::vector<size_t> columns;
  if (const auto given = request.table.input_columns.find(input.name); given != request.table.input_columns.end()) {
    const std::string subject = fmt::format("data.input_columns[{:?}]", input.name);
    for (const std::string& name : given->second) columns.push_back(sheet.require(name, subject));
  } else if (const std::optional<size_t> own = sheet.find(input.name)) {
    columns.push_back(*own);
  }
  return columns;
}

}  // namespace

InputColumns::InputColumns(const ScanRequest& request, const PhotoSheet& sheet,
                           std::span<const ColumnSummary> summaries, std::optional<size_t> group)
    : sheet_(sheet) {
  std::vector<std::pair<Field, std::vector<size_t>>> inputs;
  std::vector<size_t> taken;
  for (const Field& input : request.inputs) {
    if (input.role == Role::kImage) continue;
    std::ranges::copy(inputs.emplace_back(input, named_columns(request, sheet, input)).second,
                      std::back_inserter(taken));
  }
  if (group) taken.push_back(*group);
  const auto unnamed = std::ranges::count_if(inputs, [](const auto& input) { return input.second.empty(); });
  for (auto& [input, columns] : inputs) {
    const bool is_guessed = columns.empty();
    if (is_guessed) columns = columns_left(request, summaries, taken);
    if (is_guessed && (unnamed > 1 || columns.empty() || std::ssize(columns) != input.type.shape.count())) {
      refuse(
          R"(it has no column for the input {0:?}; name its columns in data.input_columns, as in {{{0:?}: ["a", "b"]}})",
          input.name);
    }
    add(input, columns);
    if (!is_guessed) continue;
    warnings_.push_back(fmt::format("the input {:?} takes {:?}, in that order; data.input_columns chooses otherwise",
                                    input.name, fmt::join(names_[input.name], ", ")));
  }
  for (const std::string& name : request.table.target_columns) {
    if (std::ranges::count(columns_, sheet.require(name, "data.target_columns")) == 0) continue;
    refuse("the column {:?} is a target and also feeds an input, so the model would only have to copy it", name);
  }
  decimal_marks_ = decimal_marks(sheet, columns_, summaries);
}

std::vector<size_t> InputColumns::columns_left(const ScanRequest& request, std::span<const ColumnSummary> summaries,
                                               std::vector<size_t> taken) const {
  taken.push_back(sheet_.image_column());
  for (const std::string& name : request.table.target_columns)
    taken.push_back(sheet_.require(name, "data.target_columns"));
  std::vector<size_t> left;
  for (size_t column = 0; column < summaries.size(); ++column) {
    const ColumnSummary::Kind kind = summaries[column].kind();
    const bool has_numbers = kind == ColumnSummary::Kind::kNumbers || kind == ColumnSummary::Kind::kFlags;
    if (has_numbers && std::ranges::count(taken, column) == 0 &&
        !is_bookkeeping(sheet_.names()[column], summaries[column])) {
      left.push_back(column);
    }
  }
  return left;
}

void InputColumns::add(const Field& input, const std::vector<size_t>& columns) {
  Field field{input_field(input.name), input.type};
  if (field.type.shape == Shape{0}) field.type.shape[0] = std::ssize(columns);
  if (field.type.shape.count() != std::ssize(columns)) {
    refuse("the input {:?} takes the shape {} for each sample, and has {} column{}; name them in data.input_columns",
           input.name, to_string(input.type.shape), columns.size(), columns.size() == 1 ? "" : "s");
  }
  for (const size_t column : columns) {
    const std::string& name = sheet_.names()[column];
    if (column == sheet_.image_column()) {
      refuse("the column {:?} holds the photos, and the input {:?} takes numbers", name, input.name);
    }
    if (valid_utf8(name) != name) refuse("its header is not UTF-8; save it as CSV in UTF-8");
    sheet_.find(name);  // Refuses one that comes twice.
    names_[input.name].push_back(name);
    columns_.push_back(column);
    types_.push_back(input.type.dtype);
  }
  fields_.push_back(std::move(field));
}

void InputColumns::read(const PhotoSheet::Row& row, std::vector<uint32_t>& words) const {
  if (!columns_.empty()) check_commas(sheet_, row, columns_);
  for (size_t position = 0; position < columns_.size(); ++position) {
    try {
      words.push_back(read_cell(row[columns_[position]], types_[position], decimal_marks_[position]));
    } catch (const Error& error) {
      refuse("{}: {}", sheet_.place(row.number, columns_[position]), error.what());
    }
  }
}

void store_inputs(std::span<const Field> fields, std::span<const uint32_t> words, const Sample& sample) {
  for (const Field& field : fields) {
    const std::span own = words.first(field.type.shape.count());
    words = words.subspan(own.size());
    const std::span bytes = sample.view<uint8_t>(field.name);
    if (bytes.empty()) continue;
    if (field.type.dtype == DType::kU8) {
      std::ranges::copy(own, bytes.begin());
    } else {
      std::ranges::copy(std::as_bytes(own), std::as_writable_bytes(bytes).begin());
    }
  }
}

}  // namespace traind
