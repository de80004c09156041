#include "engine/data/table_survey.h"

#include <algorithm>

#include "base/error.h"
#include "engine/data/cells.h"
#include "engine/data/photo_set.h"
#include "engine/data/photo_sheet.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

bool has_word(const fs::path& table, std::string_view words) {
  return std::ranges::any_of(words_in(table.stem().native()),
                             [&](const std::string& own) { return is_among(own, words); });
}

bool names_photos(const Source& source, const fs::path& table) {
  try {
    return PhotoSheet({source, table}).has_photos();
  } catch (const Error&) {
    return false;
  }
}

// Folders of photos that are not called after splits, batches or what they hold may be classes.
bool may_hold_classes(const Source& source, const fs::path& folder, std::span<const Source::Entry> entries) {
  int classes = 0;
  for (const Source::Entry& entry : entries) {
    if (entry.kind != Source::Kind::kFolder) continue;
    if (has_word(entry.name, "train training val valid validation test image images img imgs photos jpegimages"))
      continue;
    if (const std::vector<std::string> words = words_in(entry.name);
        words.size() > 1 && parse_number(words[1]) &&
        is_among(words[0], "batch part session patient subject case slide plate folder upload"))
      continue;
    bool has_photos = false;
    source.visit(folder / entry.name,
                 [&](const Source::Entry& inner) { has_photos |= has_photo_extension(inner.name); });
    if (has_photos && ++classes > 1) return true;
  }
  return false;
}

}  // namespace

bool has_table_extension(const fs::path& name) { return is_among(folded(name.extension().native()), ".csv .tsv .tab"); }

// A test set must not choose the checkpoint that it is to score, so it is left alone.
std::optional<Survey> survey_tables(const Source& source, const fs::path& folder) {
  std::vector<Source::Entry> entries;
  source.visit(folder, [&](Source::Entry entry) {
    if (entry.kind == Source::Kind::kFolder || has_table_extension(entry.name)) entries.push_back(std::move(entry));
  });
  for (const Source::Entry& entry : std::vector(entries)) {
    if (entry.kind != Source::Kind::kFolder || !is_among(folded(entry.name), "annotations labels metadata csv"))
      continue;
    source.visit(folder / entry.name, [&](Source::Entry inner) {
      inner.name = entry.name + "/" + inner.name;
      if (inner.kind == Source::Kind::kFile && has_table_extension(inner.name)) entries.push_back(std::move(inner));
    });
  }
  std::ranges::sort(entries, {}, &Source::Entry::name);
  std::vector<fs::path> training;
  std::vector<fs::path> validation;
  for (const Source::Entry& entry : entries) {
    const fs::path table = folder / entry.name;
    if (entry.kind != Source::Kind::kFile || has_word(table, "test testing submission")) continue;
    if (!names_photos(source, table)) continue;
    const bool validates = has_word(table, "val valid validation") && !has_word(table, "train training");
    (validates ? validation : training).push_back(table);
  }
  if (training.empty()) std::swap(training, validation);
  if (training.empty() || may_hold_classes(source, folder, entries)) return std::nullopt;
  const auto is_other = [](const fs::path& table) { return !has_word(table, "train training"); };
  if (!std::ranges::all_of(training, is_other)) std::erase_if(training, is_other);
  for (const std::vector<fs::path>* tables : {&training, &validation}) {
    if (tables->size() < 2) continue;
    refuse(
        "both {} and {} list photos; give init the table to train on, and any other with --set data.validation=TABLE",
        tables->front().string(), tables->back().string());
  }
  return Survey{training.front(), validation.empty() ? fs::path() : validation.front()};
}

}  // namespace traind
