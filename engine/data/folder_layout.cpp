#include "engine/data/folder_layout.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string_view>

#include "base/error.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using Words = std::span<const std::string_view>;
using Folders = std::vector<const FolderTree*>;

constexpr auto kTraining = std::to_array<std::string_view>({"train", "training", "trainset", "trainval"});
constexpr auto kOtherSplits = std::to_array<std::string_view>(
    {"val", "valid", "validation", "validate", "valset", "dev", "eval", "evaluation", "holdout", "test", "testing",
     "testset", "pred", "predict", "prediction", "unlabeled", "unlabelled"});
constexpr auto kParts = std::to_array<std::string_view>({"fold", "split", "part", "batch", "shard", "set", "subset"});
constexpr auto kInputs = std::to_array<std::string_view>({"image", "images", "img", "imgs", "jpegimages", "photos",
                                                          "images", "frames", "scans", "rgb", "input", "inputs",
                                                          "imagestr", "leftimg", "original", "originals"});
constexpr auto kTargets = std::to_array<std::string_view>(
    {"mask", "masks", "label", "labels", "labelstr", "annotation", "annotations", "ann", "gt", "gtfine", "groundtruth",
     "truth", "seg", "segmentation", "segmentations", "segmentationclass", "trimaps", "target", "targets"});

// Its runs of letters, in lower case. Other scripts' letters count too.
std::vector<std::string> words_of(const std::string& name) {
  std::vector<std::string> words(1);
  for (const unsigned char letter : name) {
    if (letter >= 0x80 || std::isalpha(letter) != 0) {
      words.back() += static_cast<char>(std::tolower(letter));
    } else if (!words.back().empty()) {
      words.emplace_back();
    }
  }
  if (words.back().empty()) words.pop_back();
  return words;
}

// The other words of its name, if that has one of these.
std::optional<std::vector<std::string>> beside(const FolderTree& folder, Words wanted) {
  std::vector<std::string> words = words_of(folder.name);
  if (std::erase_if(words, [&](const std::string& word) { return std::ranges::count(wanted, word) > 0; }) == 0) {
    return std::nullopt;
  }
  std::erase(words, "ground");  // Of "ground truth".
  return words;
}

bool is_called(const FolderTree& folder, Words wanted) { return beside(folder, wanted) == std::vector<std::string>(); }

Folders with_photos(const FolderTree& folder) {
  Folders found;
  for (const FolderTree& inner : folder.inner) {
    if (inner.all_photos > 0) found.push_back(&inner);
  }
  return found;
}

using Pair = std::pair<const FolderTree*, const FolderTree*>;

// The folders with a word of `own` that have a counterpart with a word of `theirs`: "train" beside "val", or
// "seg_train" beside "seg_test"; but not "train_station" beside "test_tube".
std::vector<Pair> counterparts(const Folders& folders, Words own, Words theirs) {
  std::map<std::vector<std::string>, const FolderTree*> by_rest;
  for (const FolderTree* folder : folders) {
    if (const auto rest = beside(*folder, theirs)) by_rest.emplace(*rest, folder);
  }
  std::vector<Pair> pairs;
  for (const FolderTree* folder : folders) {
    const auto rest = beside(*folder, own);
    if (!rest) continue;
    const auto found = by_rest.find(by_rest.contains(*rest) ? *rest : std::vector<std::string>());
    if (found != by_rest.end() && found->second != folder) pairs.emplace_back(folder, found->second);
  }
  return pairs;
}

// Whether neither has photos of its own, and two or more of their folders have the same names.
bool hold_same_classes(const FolderTree& one, const FolderTree& other) {
  if (&one == &other || one.own_photos > 0 || other.own_photos > 0) return false;
  const auto is_shared = [&](const FolderTree* inner) {
    return std::ranges::binary_search(other.inner, inner->name, {}, &FolderTree::name);
  };
  return std::ranges::count_if(with_photos(one), is_shared) > 1;
}

// Classes such as "mask" and "no mask" have no folder of images beside them.
void refuse_masks(const fs::path& path, const Folders& folders) {
  for (const auto& [images, labels] : counterparts(folders, kInputs, kTargets)) {
    if (images->all_photos == 0 || beside(*images, kTargets)) continue;
    refuse(
        "{} holds {:?} beside {:?}, which look like photos and their labels, and image_folder needs a folder of "
        "photos for each class; if they are classes, rename one",
        path.string(), images->name, labels->name);
  }
}

// A folder that holds splits. A class that is called "train" has photos of its own, and other classes beside it.
const FolderTree* training_split(const FolderTree& folder) {
  const Folders parts = with_photos(folder);
  const auto is_split = [](const FolderTree* part) { return beside(*part, kTraining) || beside(*part, kOtherSplits); };
  const bool are_all_splits = std::ranges::all_of(parts, is_split);
  for (const auto& [part, other] : counterparts(parts, kTraining, kOtherSplits)) {
    if (part->own_photos == 0 || are_all_splits) return part;
  }
  return nullptr;
}

const FolderTree* sole_wrapper(const FolderTree& folder) {
  const Folders parts = with_photos(folder);
  if (parts.size() != 1 || parts[0]->own_photos > 0) return nullptr;
  return with_photos(*parts[0]).size() > 1 || sole_wrapper(*parts[0]) != nullptr ? parts[0] : nullptr;
}

void refuse_too_high(const fs::path& path, const FolderTree& tree) {
  fs::path better = path;
  const FolderTree* folder = &tree;
  while (folder->own_photos == 0) {
    const FolderTree* split = training_split(*folder);
    const FolderTree* next = split != nullptr ? split : sole_wrapper(*folder);
    if (next == nullptr) break;
    better /= (folder = next)->name;
  }
  if (folder == &tree) return;
  std::vector<std::string> names;
  for (const FolderTree* part : with_photos(tree)) names.push_back(part->name);
  names.resize(std::min<size_t>(names.size(), 4));
  refuse("{} lies above the training set, so its classes would be {:?}; name {} instead{}", path.string(),
         fmt::join(names, ", "), better.string(),
         folder->own_photos > 0 ? ", once its photos are in a folder for each class" : "");
}

// "train" beside "extra", "learn" beside "test", or "fold_1" beside "fold_2", with the same classes in both.
void refuse_sets_side_by_side(const fs::path& path, const Folders& folders) {
  const auto named = std::ranges::find_if(folders, [](const FolderTree* folder) {
    return is_called(*folder, kTraining) || is_called(*folder, kOtherSplits) || is_called(*folder, kParts);
  });
  if (named == folders.end()) return;
  for (const FolderTree* other : folders) {
    if (!hold_same_classes(**named, *other)) continue;
    refuse(
        "{} holds {:?} and {:?}, which have the same folders in them and so look like two sets; name {} instead, or if "
        "they are classes, rename {:?}",
        path.string(), (*named)->name, other->name,
        (path / (is_called(**named, kOtherSplits) ? other : *named)->name).string(), (*named)->name);
  }
}

// Its test photos would be trained on.
void refuse_splits_in_class(const fs::path& path, const FolderTree& folder) {
  for (const auto& [train, other] : counterparts(with_photos(folder), kTraining, kOtherSplits)) {
    if (!is_called(*train, kTraining)) continue;
    refuse(
        "{} holds {:?} beside {:?}, so it is split, and as a class all of it would be trained on; data.train must name "
        "a folder of classes that holds training photos alone",
        path.string(), train->name, other->name);
  }
}

// A job without it would take its photos for other classes'.
void refuse_unreadable_class(const fs::path& path, const FolderTree& folder) {
  if (folder.all_photos > 0 || folder.foreign_image.empty()) return;
  refuse(
      "{} has only images that cannot be read, such as {}; convert them to JPEG or PNG, or if it is no class, move it "
      "out of there",
      path.string(), folder.foreign_image);
}

// A test set among the classes, or an archive that was unpacked into itself.
void refuse_inner_set(const fs::path& path, const Folders& classes) {
  std::set<std::string_view> names;
  for (const FolderTree* folder : classes) {
    if (folder->own_photos > 0) names.insert(folder->name);
  }
  for (const FolderTree* folder : classes) {
    const auto is_class = [&](const FolderTree* inner) { return names.contains(inner->name); };
    if (folder->own_photos == 0 && std::ranges::count_if(with_photos(*folder), is_class) > 1) {
      refuse("{} has folders of the same classes as {}, so it is a set and not a class; move it out of there",
             (path / folder->name).string(), path.string());
    }
  }
}

}  // namespace

void check_class_folders(const fs::path& path, const FolderTree& tree) {
  const Folders classes = with_photos(tree);
  Folders all;
  for (const FolderTree& folder : tree.inner) all.push_back(&folder);
  refuse_masks(path, classes.size() == 1 ? all : classes);
  for (const FolderTree* folder : classes) refuse_masks(path / folder->name, with_photos(*folder));
  refuse_too_high(path, tree);
  refuse_sets_side_by_side(path, classes);
  refuse_inner_set(path, classes);
  for (const FolderTree& folder : tree.inner) {
    refuse_splits_in_class(path / folder.name, folder);
    refuse_unreadable_class(path / folder.name, folder);
  }
}

}  // namespace traind
