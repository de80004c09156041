#include "engine/data/table_rows.h"

#include <fmt/format.h>

#include <bit>

#include "engine/data/label_names.h"

namespace traind {
namespace {

using Row = PhotoSheet::Row;

constexpr int64_t kBytesPerColumn = 4 << 10;  // Its summary, and its cells in the first rows.
constexpr int64_t kParserBytes = 2 << 20;

// Only the training set's table must have it.
std::optional<size_t> group_column(const ScanRequest& request, const PhotoSheet& sheet) {
  const std::string& name = request.table.group_column;
  if (name.empty()) return std::nullopt;
  return request.root_belongs_to.empty() ? sheet.require(name, "data.group_column") : sheet.find(name);
}

std::string name_in(const PhotoSheet& sheet, const Row& row) {
  if (!sheet.has_image_column()) return fmt::format("row {}", row.number);
  try {
    return sheet.finder().name_of(row[sheet.image_column()]);
  } catch (const Error& error) {
    refuse("{}: {}", sheet.place(row.number, sheet.image_column()), error.what());
  }
}

uint64_t hash_words(std::span<const uint32_t> words, uint64_t seed = 0) {
  return hash_of({reinterpret_cast<const char*>(words.data()), words.size_bytes()}, seed);
}

}  // namespace

TableRows::TableRows(const ScanRequest& request, const PhotoSheet& sheet, DatasetInfo& info) {
  const std::optional<size_t> group = group_column(request, sheet);
  Contents contents = summarise(sheet);
  if (request.table.follows_split && request.root_belongs_to.empty())
    split_ = SplitColumn::find(sheet, contents.columns);
  const int64_t all_rows = contents.rows;
  if (split_) contents = summarise(sheet);  // Test rows may have no targets.
  test_rows_ = all_rows - contents.rows;
  if (contents.rows == 0) {
    refuse("it has 0 samples; it needs a row for each {} below its header",
           sheet.has_image_column() ? "photo" : "sample");
  }
  ScanRequest found = request;
  found.table.follows_split = split_.has_value();
  const InputColumns inputs(found, sheet, contents.columns, group);
  inputs_ = inputs.fields();
  info.table = found.table;
  info.table.input_columns = inputs.names();
  info.warnings = inputs.warnings();

  std::optional<TargetColumns> targets;
  if (request.needs_targets) {
    std::vector<size_t> others = inputs.columns();
    if (group) others.push_back(*group);
    target_ = targets.emplace(found, sheet, contents.columns, others).field();
    info.classes = targets->output_names();
    info.table.target_columns = targets->names();
    std::ranges::copy(targets->warnings(), std::back_inserter(info.warnings));
  }
  listing_.reserve(contents.rows, contents.name_bytes);
  LabelNames labels;
  read_rows(sheet, inputs, targets, group, labels);
  const bool hold_labels = targets && targets->hold_labels();
  if (hold_labels) assign_classes(request, *targets, labels, info);
  scan_bytes_ = labels.bytes() + std::ssize(contents.columns) * kBytesPerColumn + kParserBytes;
  if (!sheet.has_image_column()) return;
  listing_.sort();
  if (request.for_each_earlier_name) keep_earlier(request);
  merge_repeats(hold_labels);
}

void TableRows::finish(const ScanRequest& request, const PhotoSheet& sheet, DatasetInfo& info) {
  if (split_) record_split(sheet, *split_, info);
  info.outputs = std::ssize(info.classes);
  std::ranges::copy(inputs_, std::back_inserter(info.schema.fields));
  if (!target_.empty()) info.schema.fields.push_back(labelled_image({}, target_, info.outputs).fields.back());
  for (std::string& warning : info.warnings) warning = fmt::format("{}: {}", request.path.string(), warning);
  scan_bytes_ += sheet.bytes();
}

int32_t TableRows::class_of(int64_t index) const {
  return target_ == fields::kLabel ? listing_.first_word(listing_.photos[index]) : 0;
}

std::vector<int32_t> TableRows::tags_of(int64_t index) const {
  const std::vector<uint32_t> words = listing_.copy_words(listing_.photos[index]);
  return {words.begin(), words.end()};
}

void TableRows::read(int64_t index, const Sample& sample) const {
  store_inputs(inputs_, listing_.inputs_of(listing_.photos[index]), sample);
  for (int32_t& label : sample.view<int32_t>(fields::kLabel)) label = class_of(index);
  const std::span<float> outputs = sample.view<float>(target_);
  if (target_ == fields::kLabel || outputs.empty()) return;
  const std::vector<uint32_t> words = listing_.copy_words(listing_.photos[index]);
  if (target_ == fields::kValues) {
    std::ranges::transform(words, outputs.begin(), [](uint32_t bits) { return std::bit_cast<float>(bits); });
  } else {
    std::ranges::fill(outputs, 0);
    for (const uint32_t tag : words) outputs[tag] = 1;
  }
}

uint64_t TableRows::hash_inputs(int64_t index) const {
  return inputs_.empty() ? 0 : hash_words(listing_.inputs_of(listing_.photos[index]));
}

uint32_t TableRows::hash_row(int64_t index) const {
  return static_cast<uint32_t>(hash_words(listing_.copy_words(listing_.photos[index]), hash_inputs(index)));
}

Part TableRows::part_of(const PhotoSheet& sheet, const Row& row) const {
  return split_ ? split_->part_of(sheet, row) : Part::kTrain;
}

TableRows::Contents TableRows::summarise(const PhotoSheet& sheet) const {
  Contents contents{std::vector<ColumnSummary>(sheet.names().size())};
  sheet.for_each_row([&](const Row& row) {
    if (part_of(sheet, row) == Part::kTest) return;
    ++contents.rows;
    contents.name_bytes += sheet.has_image_column() ? row[sheet.image_column()].size() : name_in(sheet, row).size();
    for (size_t column = 0; column < contents.columns.size(); ++column) {
      if (column != sheet.image_column()) contents.columns[column].add(row.number, row[column]);
    }
  });
  return contents;
}

void TableRows::read_rows(const PhotoSheet& sheet, const InputColumns& inputs,
                          const std::optional<TargetColumns>& targets, std::optional<size_t> group,
                          LabelNames& labels) {
  std::vector<uint32_t> input_words;
  std::vector<uint32_t> words;
  sheet.for_each_row([&](const Row& row) {
    const Part part = part_of(sheet, row);
    if (part == Part::kTest) return;
    const std::string name = name_in(sheet, row);
    if (group && (row[*group].empty() || means_missing(row[*group]))) {
      refuse("{} has no value, and data.group_column needs one in every row", sheet.place(row.number, *group));
    }
    input_words.clear();
    words.clear();
    inputs.read(row, input_words);
    if (targets) targets->read(row, labels, words);
    listing_.add(name, row.number, input_words, group ? std::optional(hash_of(label_key(row[*group]))) : std::nullopt,
                 words);
    listing_.photos.back().part = part;
  });
}

void TableRows::assign_classes(const ScanRequest& request, const TargetColumns& targets, const LabelNames& labels,
                               DatasetInfo& info) {
  LabelNames::Classes classes = targets.classes_of(labels, request, std::ssize(listing_.photos));
  for (Photo& photo : listing_.photos) {
    const auto words = listing_.words_of(photo);
    for (uint32_t& word : words) word = classes.by_spelling[word];
    std::ranges::sort(words);
    photo.count = std::unique(words.begin(), words.end()) - words.begin();
  }
  info.classes = std::move(classes.names);
  std::ranges::copy(classes.warnings, std::back_inserter(info.warnings));
}

// Marks the photos that the job's checkpoint lists. One that is gone gets its extension from there.
void TableRows::keep_earlier(const ScanRequest& request) {
  std::vector<std::pair<std::span<Photo>, std::string>> gone;
  request.for_each_earlier_name([&](const std::string& name) {
    std::span photos = listing_.named(name);
    if (photos.empty()) {
      photos = listing_.named(std::string_view(name).substr(0, name.rfind('.')));
      if (!photos.empty()) gone.emplace_back(photos, name);
    }
    for (Photo& photo : photos) photo.stays = true;
  });
  for (const auto& [photos, name] : gone) {
    for (Photo& photo : photos) listing_.rename(photo, name);
  }
  listing_.sort();
}

// A photo is one sample, so that it cannot be on both sides of a split. Rows of one tag each add up.
void TableRows::merge_repeats(bool hold_labels) {
  std::vector<Photo>& photos = listing_.photos;
  size_t kept = 0;
  for (size_t start = 0, end = 0; start < photos.size(); start = end) {
    Photo photo = photos[start];
    const std::string_view name = listing_.name_of(photo);
    std::vector<uint32_t> added;
    for (end = start + 1; end < photos.size() && listing_.name_of(photos[end]) == name; ++end) {
      const Photo& other = photos[end];
      if (listing_.group_of(other) != listing_.group_of(photo)) {
        refuse("rows {} and {} put {:?} in two groups", photo.row, other.row, name);
      }
      if (other.part != photo.part)
        refuse("rows {} and {} put {:?} on both sides of the split", photo.row, other.row, name);
      if (listing_.inputs_of(other) != listing_.inputs_of(photo)) {
        refuse("rows {} and {} both name {:?}, and give it different inputs; keep one of them", photo.row, other.row,
               name);
      }
      if (std::ranges::equal(listing_.words_of(photo), listing_.words_of(other))) continue;
      if (!hold_labels || target_ != fields::kTags || photo.count != 1 || other.count != 1) {
        refuse("rows {} and {} both name {:?}, and give it different targets; keep one of them{}", photo.row, other.row,
               name,
               hold_labels && target_ == fields::kLabel
                   ? R"(, or if a photo may have several labels, set task to "multilabel")"
                   : "");
      }
      added.push_back(listing_.first_word(other));
    }
    if (!added.empty()) {
      added.push_back(listing_.first_word(photo));
      std::ranges::sort(added);
      added.erase(std::unique(added.begin(), added.end()), added.end());
      listing_.set_words(photo, listing_.inputs_of(photo), listing_.group_of(photo), added);
    }
    photos[kept++] = photo;
  }
  photos.resize(kept);
}

void TableRows::record_split(const PhotoSheet& sheet, const SplitColumn& split, DatasetInfo& info) const {
  const std::string& name = sheet.names()[split.column()];
  const int64_t held_out = std::ranges::count(listing_.photos, Part::kValidation, &Photo::part);
  if (held_out == info.samples) refuse("the column {:?} leaves no row to train on", name);
  if (test_rows_ > 0) {
    info.warnings.push_back(
        fmt::format("{} rows are left out, as the column {:?} keeps them for testing", test_rows_, name));
  }
  if (held_out == 0) return;
  for (const Photo& photo : listing_.photos) info.held_out.push_back(photo.part == Part::kValidation);
}

std::shared_ptr<const Dataset> scan_table(
    const ScanRequest& request, const std::function<std::shared_ptr<const Dataset>(const PhotoSheet&)>& make) {
  request.source.open(request.path);  // If this fails, the message has the path already.
  try {
    return make(PhotoSheet(request));
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", request.path.string(), error.what());
  }
}

}  // namespace traind
