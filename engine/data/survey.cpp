#include "engine/data/survey.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "engine/data/cells.h"
#include "engine/data/photo_set.h"
#include "engine/data/recognition.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

// For a look at what lies beside the data, which the job need not be able to read.
template <typename Look>
auto or_nothing(const Look& look) -> decltype(look()) {
  try {
    return look();
  } catch (const Error&) {
    return {};
  }
}

std::optional<FoundData> set_at(const Source& source, const fs::path& folder) {
  for (const FormatDef* format : all_formats()) {
    if (format->survey == nullptr) continue;
    if (std::optional<Survey> sets = format->survey(source, folder)) return FoundData{format, std::move(*sets)};
  }
  return std::nullopt;
}

// The first folder of one of these names that is a set by itself. So a class that is called "train" is none.
std::optional<FoundData> set_in(const Source& source, const fs::path& folder,
                                std::initializer_list<std::string> names) {
  for (std::string name : names) {
    for (const size_t capitals : {size_t{0}, size_t{1}, name.size()}) {
      for (char& letter : std::span(name).first(capitals)) letter = static_cast<char>(std::toupper(letter));
      if (!or_nothing([&] { return source.is_folder(folder / name); })) continue;
      if (std::optional<FoundData> set = set_at(source, folder / name)) return set;
    }
  }
  return std::nullopt;
}

// Photos in "bus" beside "train/diesel" and "train/steam" may be two classes, or a set with something beside it.
void refuse_if_class(const Source& source, const fs::path& root, const FoundData& found) {
  const fs::path& train = found.sets.train;
  if (!found.format->decodes() || !source.is_folder(train)) return;
  const std::vector<Source::Entry> entries = or_nothing([&] { return source.list(root); });
  const auto is_other_split = [](const Source::Entry& entry) {
    return folded(entry.name).starts_with("val") || folded(entry.name).starts_with("test");
  };
  if (std::ranges::any_of(entries, is_other_split)) return;
  for (const Source::Entry& entry : entries) {
    const fs::path other = root / entry.name;
    if (other == train || entry.name == "__MACOSX") continue;
    if (std::ranges::none_of(or_nothing([&] { return source.list(other); }), has_photo_extension,
                             &Source::Entry::name)) {
      continue;
    }
    refuse(
        "{} may be the training set, or a class beside {}; for the first, give init that folder, and for the second, "
        "write the job file by hand",
        train.string(), other.string());
  }
}

// A folder of classes may also hold a table, whose labels may be the ones that are meant.
void warn_of_other_sets(const Source& source, const fs::path& root, FoundData& found) {
  if (!found.format->decodes() || !source.is_folder(found.sets.train)) return;
  for (const Source::Entry& entry : or_nothing([&] { return source.list(root); })) {
    if (entry.kind != Source::Kind::kFile) continue;
    const fs::path file = root / entry.name;
    const FormatDef* format = or_nothing([&] { return &recognise_format(source, file); });
    if (format == nullptr || format == found.format) continue;
    found.warnings.push_back(fmt::format("the job reads {} as {}, and not {}; to train on that, give init that file",
                                         found.sets.train.string(), found.format->name, file.string()));
    return;
  }
}

// One folder of photos, such as train/images, is no set of classes. A file beside `train` may then list them.
std::optional<FoundData> list_beside(const Source& source, const fs::path& root, const FoundData& found) {
  if (!found.format->decodes() || !source.is_folder(found.sets.train)) return std::nullopt;
  if (std::ranges::count(source.list(found.sets.train), Source::Kind::kFolder, &Source::Entry::kind) > 1) {
    return std::nullopt;
  }
  std::optional<FoundData> list = or_nothing([&] { return set_at(source, root); });
  return list && !source.is_folder(list->sets.train) ? list : std::nullopt;
}

FoundData survey_file(const Source& source, const fs::path& file) {
  FoundData found{&recognise_format(source, file), {file}};
  if (found.format->survey == nullptr) return found;
  const std::optional<Survey> around = or_nothing([&] { return found.format->survey(source, file.parent_path()); });
  if (around && around->train == file) found.sets = *around;
  return found;
}

}  // namespace

FoundData survey_data(const Source& source, const fs::path& path) {
  if (is_pattern(source, path)) {
    const FormatDef& format = recognise_format(source, path);
    return {&format, format.survey(source, path).value()};
  }
  if (!source.is_folder(path)) return survey_file(source, path);
  // A set that follows its own split is named as a whole.
  const FormatDef& boxes = *only_format_with(fields::kBoxes);
  std::optional<FoundData> found;
  if (std::optional<Survey> sets = boxes.survey(source, path)) {
    found = {&boxes, std::move(*sets)};
  } else if (found = set_in(source, path, {"train", "training"}); found) {
    if (std::optional<FoundData> list = list_beside(source, path, *found)) return std::move(*list);
    refuse_if_class(source, path, *found);
    // A test set must not choose the checkpoint that it is to score, so a share of `train` is held out instead.
    const std::optional<FoundData> second = set_in(source, path, {"val", "valid", "validation"});
    if (second && second->format == found->format) found->sets.validation = second->sets.train;
  } else {
    found = set_at(source, path);
  }
  if (found) {
    warn_of_other_sets(source, path, *found);
    return *found;
  }
  std::vector<std::string_view> layouts;
  for (const FormatDef* format : all_formats()) {
    if (format->survey != nullptr) layouts.push_back(format->layout);
  }
  refuse("found no data in {}. It, or a folder `train` in it, should be or hold one of these: {}", path.string(),
         fmt::join(layouts, "; "));
}

}  // namespace traind
