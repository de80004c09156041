#include "worker/inference/named_samples.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <set>

#include "engine/data/input_columns.h"
#include "engine/data/named_arrays.h"
#include "engine/data/photo_set.h"
#include "engine/data/roots.h"
#include "engine/data/table_survey.h"
#include "worker/config/named_inputs.h"
#include "worker/config/table_keys.h"
#include "worker/inference/answers.h"
#include "worker/inference/input_array.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

// The same however a table or a caller writes it. It starts with a slash, so one that ends another does so at a folder.
std::string plain_path(std::string written) {
  std::ranges::replace(written, '\\', '/');
  fs::path path = (fs::path("/") / written).lexically_normal();
  if (has_photo_extension(written)) path.replace_extension();
  return path;
}

std::string folder_of(const internal::Input& file) {
  const std::string folder = fs::path(file.name()).parent_path();
  return folder.empty() ? "." : folder;
}

}  // namespace

void NamedFiles::Table::store(int64_t row, const Sample& sample) const {
  store_inputs(fields, std::span(words).subspan(row * (words.size() / rows)), sample);
}

// The row whose path shares the longest ending with the photo's, of those where one path ends the other.
int64_t NamedFiles::Table::row_of(const std::string& photo) const {
  const std::string path = plain_path(photo);
  std::map<size_t, std::vector<int64_t>> by_length;
  for (auto [entry, end] = photos.equal_range(fs::path(path).filename()); entry != end; ++entry) {
    const auto& [listed, row] = entry->second;
    if (path.ends_with(listed) || listed.ends_with(path))
      by_length[std::min(path.size(), listed.size())].push_back(row);
  }
  if (by_length.empty()) refuse("the table has no row for it");
  if (by_length.rbegin()->second.size() > 1) refuse("the table has several rows that could be for it");
  return by_length.rbegin()->second.front();
}

NamedFiles::NamedFiles(const PhaseSettings& phase, const google::protobuf::RepeatedPtrField<internal::Input>& files)
    : phase_(phase), inputs_(wanted_inputs(phase.model, phase.format)), transform_(plain_transform(phase)) {
  std::map<std::string, size_t> by_folder;
  std::set<std::string> folders_of_inputs;
  for (const internal::Input& file : files) {
    if (input_in(file) != nullptr) folders_of_inputs.insert(folder_of(file));
  }
  std::vector<fs::path> photos;
  for (const internal::Input& file : files) {
    const bool is_table = has_table_extension(file.name());
    if (inputs_.size() > 1 && input_in(file) != nullptr) {
      add_array(file, by_folder);
    } else if (inputs_.size() > 1 && is_array(file.name()) && folders_of_inputs.contains(folder_of(file))) {
      continue;  // Such as the labels.
    } else if (is_table && phase.format.decodes() && inputs_.size() > 1) {
      if (table_of_photos_) refuse("{} is a second table; give one that lists all the photos", file.name());
      const auto fault = fault_in(std::array{&file}, [&] { table_of_photos_ = read_table(file); });
      if (fault) refuse("{}: {}", file.name(), fault->error());
    } else {
      groups_.push_back({file.name(), {&file}, std::ssize(photos)});
      if (phase.format.decodes() && !is_array(file.name())) photos.emplace_back(file.file());
    }
  }
  if (groups_.empty())
    refuse("the table only gives the photos their further inputs; name the photos or their folder too");
  if (!photos.empty()) photos_ = open_photos(DataRoots({photos.front().parent_path()}), photos);
}

// The input that an array is named after, if any.
const Field* NamedFiles::input_in(const internal::Input& file) const {
  const auto found = std::ranges::find(inputs_, fs::path(file.name()).stem().string(), &Field::name);
  return is_array(file.name()) && found != inputs_.end() ? &*found : nullptr;
}

void NamedFiles::add_array(const internal::Input& file, std::map<std::string, size_t>& by_folder) {
  const auto [entry, is_new] = by_folder.try_emplace(folder_of(file), groups_.size());
  if (is_new) groups_.push_back({entry->first});
  groups_[entry->second].files.push_back(&file);
}

NamedFiles::Table NamedFiles::read_table(const internal::Input& file) {
  constexpr int64_t kBytesPerPhoto = 160;
  constexpr int64_t kParserBytes = 2 << 20;
  const DataRoots roots({fs::path(file.file()).parent_path()});
  ScanRequest request{.source = roots, .path = file.file(), .inputs = inputs_};
  request.table.input_columns = table_keys_of(phase_.data).input_columns;
  std::erase_if(request.inputs, [](const Field& input) { return input.role == Role::kImage; });
  const PhotoSheet sheet(request);
  // An input of which it has no column may be one that only the loss needs.
  std::erase_if(request.inputs, [&](const Field& input) {
    const auto is_there = [&](const std::string& column) { return sheet.find(column).has_value(); };
    return std::ranges::none_of(request.table.input_columns[input.name], is_there);
  });
  std::vector<ColumnSummary> summaries(sheet.names().size());
  Table table;
  sheet.for_each_row([&](const PhotoSheet::Row& row) {
    for (size_t column = 0; column < summaries.size(); ++column) summaries[column].add(row.number, row[column]);
    ++table.rows;
  });
  const InputColumns columns(request, sheet, summaries, std::nullopt);
  table.fields = columns.fields();
  table.words.reserve(table.rows * columns.columns().size());
  const std::optional<size_t> image =
      phase_.format.decodes() ? std::optional(sheet.require(phase_.data.image_column(), "data.image_column"))
                              : std::nullopt;
  int64_t bytes = kParserBytes;
  sheet.for_each_row([&](const PhotoSheet::Row& row) {
    columns.read(row, table.words);
    if (!image) return;
    const std::string path = plain_path(std::string(row[*image]));
    table.photos.emplace(fs::path(path).filename(), std::pair(path, std::ssize(table.photos)));
    bytes += kBytesPerPhoto + 2 * std::ssize(path);
  });
  table_bytes_ = std::max<int64_t>(table_bytes_, bytes + std::span(table.words).size_bytes());
  return table;
}

NamedSamples NamedFiles::open(const Group& group) {
  const internal::Input& first = *group.files.front();
  if (is_array(first.name())) return open_arrays(group);
  if (phase_.format.decodes()) return open_photo(group);
  if (!phase_.format.only_feeds_by_name) refuse_unprepared();
  const auto table = std::make_shared<Table>(read_table(first));
  return {{table->fields}, table->rows, std::bind_front(&Table::store, table)};
}

NamedSamples NamedFiles::open_arrays(const Group& group) const {
  const auto arrays = std::make_shared<std::vector<NamedArray>>();
  Schema schema;
  for (const Field& input : inputs_) {
    const auto feeds_it = [&](const internal::Input* file) { return inputs_.size() == 1 || input_in(*file) == &input; };
    const auto file = std::ranges::find_if(group.files, feeds_it);
    if (file == group.files.end()) continue;
    schema.fields.push_back(arrays->emplace_back(input, File::open((*file)->file(), O_RDONLY), true).field());
  }
  if (arrays->empty()) {
    refuse("it is not named after an input of the graph, as {}.npy would be", inputs_.front().name);
  }
  check_same_samples(*arrays);
  return {schema, arrays->front().samples(), [arrays](int64_t index, const Sample& sample) {
            for (const NamedArray& array : *arrays) array.read(index, sample);
          }};
}

NamedSamples NamedFiles::open_photo(const Group& group) {
  Schema schema{{{fields::kImage, {DType::kU8, transform_.shape()}, Role::kImage}}};
  const Table* table = table_of_photos_ ? &*table_of_photos_ : nullptr;
  if (table != nullptr) std::ranges::copy(table->fields, std::back_inserter(schema.fields));
  const int64_t row = table != nullptr ? table->row_of(group.path) : 0;
  return {schema, 1, [this, table, row, photo = group.photo](int64_t /*index*/, const Sample& sample) {
            if (!reader_) reader_ = photos_->reader(transform_);
            Random unused({0});
            if (const auto damage = reader_->read(photo, unused, sample)) refuse("{}", damage->reason);
            if (table != nullptr) table->store(row, sample);
          }};
}

int64_t NamedFiles::bytes() const {
  return table_bytes_ + (photos_ ? photos_->bytes() + photos_->reader_bytes(transform_, 1) : 0);
}

}  // namespace traind
