#include "engine/data/folder_survey.h"

#include <algorithm>
#include <array>
#include <map>

#include "base/error.h"
#include "engine/data/cells.h"
#include "engine/data/photo_set.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> folders_in(const Source& source, const fs::path& folder, bool& has_photos) {
  std::vector<fs::path> folders;
  source.visit(folder, [&](const Source::Entry& entry) {
    if (entry.kind != Source::Kind::kFolder) {
      has_photos = has_photos || has_photo_extension(entry.name);
    } else if (entry.name != "__MACOSX") {
      folders.push_back(folder / entry.name);
    }
  });
  std::ranges::sort(folders);
  return folders;
}

bool holds_photos(const Source& source, const fs::path& folder, int depth = 0) {
  constexpr int kMaxDepth = 8;  // A link may lead in a circle.
  bool has_photos = false;
  const std::vector<fs::path> inner = folders_in(source, folder, has_photos);
  const auto holds = [&](const fs::path& one) { return holds_photos(source, one, depth + 1); };
  return has_photos || (depth < kMaxDepth && std::ranges::any_of(inner, holds));
}

// The extension of each photo directly in a folder, by its stem. Both are in lower case.
using Stems = std::map<std::string, std::string>;

Stems stems_in(const Source& source, const fs::path& folder) {
  Stems stems;
  source.visit(folder, [&](const Source::Entry& entry) {
    const fs::path name = folded(entry.name);
    if (has_photo_extension(entry.name)) stems.emplace(name.stem(), name.extension());
  });
  return stems;
}

[[noreturn]] void refuse_pairs(const fs::path& one, const fs::path& other) {
  refuse(
      "{} and {} look like photos and their masks, and not like photos of classes; to segment, put them in folders "
      "called images and masks; if they are classes, write the job file by hand",
      one.string(), other.string());
}

bool is_named_for_masks(const fs::path& folder) {
  const std::string name = folded(folder.filename().native());
  const auto holds = [&](const char* word) { return name.find(word) != std::string::npos; };
  return std::ranges::any_of(std::array{"mask", "label", "annot", "truth", "segm", "_gt"}, holds) || name == "gt" ||
         name == "seg";
}

// A folder such as "train_masks", whose files are named after those of a folder beside it.
void refuse_named_masks(const Source& source, const std::vector<fs::path>& folders) {
  const auto masks = std::ranges::find_if(folders, is_named_for_masks);
  if (masks == folders.end()) return;
  const Stems mask_stems = stems_in(source, *masks);
  for (const fs::path& folder : folders) {
    if (mask_stems.empty() || is_named_for_masks(folder)) continue;
    const Stems stems = stems_in(source, folder);
    const auto has_mask = [&](const auto& photo) {
      const auto mask = mask_stems.lower_bound(photo.first);
      return mask != mask_stems.end() && mask->first.starts_with(photo.first);
    };
    if (stems.size() == mask_stems.size() && std::ranges::all_of(stems, has_mask)) refuse_pairs(folder, *masks);
  }
}

// The scan knows folders of masks by their names. These are the pairs that only their files' names give away, which is
// too weak a sign to refuse a job for, and too strong a one to guess against.
void refuse_masks(const Source& source, const std::vector<fs::path>& folders) {
  for (const fs::path& folder : folders) {
    const Stems stems = stems_in(source, folder);
    for (const auto& [stem, extension] : stems) {
      for (const char* suffix : {"_mask", "-mask", "_seg", "_segmentation", "_label", "_gt"}) {
        const auto mask = stems.find(stem + suffix);
        if (mask != stems.end()) refuse_pairs(folder / (stem + extension), mask->first + mask->second);
      }
    }
  }
  refuse_named_masks(source, folders);
  if (folders.size() != 2) return;
  const auto are_pair = [](const auto& one, const auto& other) {
    return one.first == other.first && one.second != other.second;
  };
  const Stems first = stems_in(source, folders[0]);
  if (!first.empty() && std::ranges::equal(first, stems_in(source, folders[1]), are_pair)) {
    refuse_pairs(folders[0], folders[1]);
  }
}

}  // namespace

std::optional<Survey> survey_class_folders(const Source& source, const fs::path& folder) {
  bool has_loose_photos = false;  // The scan refuses those.
  std::vector<fs::path> classes = folders_in(source, folder, has_loose_photos);
  std::erase_if(classes, [&](const fs::path& one) { return !holds_photos(source, one); });
  if (classes.empty()) return std::nullopt;
  refuse_masks(source, classes);
  return Survey{folder};
}

}  // namespace traind
