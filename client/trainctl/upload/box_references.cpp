#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <sstream>

#include "client/trainctl/coco_listing.h"
#include "client/trainctl/inputs.h"
#include "client/trainctl/upload/names.h"
#include "client/trainctl/upload/references.h"

namespace traind::trainctl {
namespace {

namespace fs = std::filesystem;

constexpr size_t kPhotosTried = 16;
constexpr uintmax_t kMostDescriptionBytes = 1 << 20;
constexpr size_t kMostPathsOfPart = 256;
constexpr int kLevelsOfNames = 3;
constexpr std::string_view kLabelFolders = "annotations annotation annots anno ann labels label xml xmls";
constexpr std::string_view kPhotoFolders = "images image imgs img photos jpegimages data obj";
constexpr std::string_view kParts = "train training trainval val valid validation dev eval test testing holdout";

std::string portable(std::string path) {
  std::ranges::replace(path, '\\', '/');
  path.erase(path.find_last_not_of(" \t\r") + 1);
  return path.erase(0, path.find_first_not_of(" \t"));
}

Folders select_listed(const std::vector<std::string>& names, std::span<const PhotoSearch::Tier> tiers,
                      Selection& selection) {
  if (names.empty()) return {};
  std::vector<std::string> examples(std::min(names.size(), kPhotosTried));
  for (size_t index = 0; index < examples.size(); ++index)
    examples[index] = names[index * names.size() / examples.size()];
  PhotoSearch search(PhotoSearch::Kind::kBoxes);
  Folders folders = search.choose(tiers, examples);
  for (const std::string& name : names) search.select(folders, name, selection);
  return folders;
}

// As labels/val is for images/val. Without such a folder, the labels lie beside the photos.
fs::path labels_for(const fs::path& photos) {
  fs::path above = photos;
  while (above.has_relative_path() && !is_called(above, kPhotoFolders)) above = above.parent_path();
  for (const char* name : {"labels", "Labels"}) {
    fs::path labels = normal_join(above.parent_path() / name, photos.lexically_relative(above));
    if (above.has_relative_path() && is_folder(labels)) return labels;
  }
  return photos;
}

void select_class_names(fs::path labels, Selection& selection) {
  for (int level = 0; level < kLevelsOfNames; ++level, labels = labels.parent_path()) {
    for (const char* name :
         {"data.yaml", "dataset.yaml", "classes.txt", "obj.names", "classes.names", "_darknet.labels", "labels.txt"}) {
      selection.add_file(labels / name);
    }
  }
}

bool is_photo_or_label(const std::string& name) { return is_photo(name) || has_ending(name, ".txt"); }

void select_yolo_folder(fs::path photos, bool needs_names, Selection& selection) {
  if (is_folder(photos / "images")) photos /= "images";
  selection.add_folder(photos, is_photo_or_label);
  selection.add_folder(labels_for(photos), is_photo_or_label);
  if (needs_names) select_class_names(labels_for(photos), selection);
}

void select_yolo_list(const fs::path& list, const fs::path& top, Selection& selection) {
  selection.add_file(list);
  std::vector<std::string> names;
  std::istringstream lines(read_text_file(list));
  for (std::string line; std::getline(lines, line);) {
    if (std::string name = portable(line); is_photo(name)) names.push_back(std::move(name));
  }
  const PhotoSearch::Tier places = [&] { return Folders{list.parent_path(), top, top / "images"}; };
  Selection photos = selection.empty_like();
  select_listed(names, {&places, 1}, photos);
  std::map<fs::path, fs::path> label_folders;
  for (const fs::path photo : photos.paths()) {
    const auto [labels, is_new] = label_folders.try_emplace(photo.parent_path());
    if (is_new) labels->second = labels_for(photo.parent_path());
    selection.add_file(labels->second / photo.filename().replace_extension(".txt"));
  }
  selection.merge(std::move(photos));
}

// `root` and absolute paths are often those of another computer. Roboflow writes "../train" for what lies beside the
// file. Returns the path as it would be written from `own`, or an empty one.
std::string locate(const fs::path& own, const std::string& root, const std::string& written) {
  std::vector<std::string> places;
  if (!root.empty()) {
    for (const fs::path ending : endings_of_path(root)) places.push_back(ending / written);
  }
  if (written.starts_with("../")) places.insert(places.empty() ? places.end() : places.begin() + 1, written.substr(3));
  for (const std::string& ending : endings_of_path(written)) places.push_back(ending);
  const auto found = std::ranges::find_if(places, [&](const std::string& place) {
    return is_folder(normal_join(own, place)) || is_file(normal_join(own, place));
  });
  return found == places.end() ? "" : *found;
}

}  // namespace

Folders select_photos_of_coco(const fs::path& file, const PhotoRoots& roots, Selection& selection) {
  const std::optional<CocoListing> listing = CocoListing::read(file);
  if (!listing) return {};
  std::vector<std::string> names;
  for (const CocoListing::Entry& image : listing->images()) names.push_back(image.name);
  const fs::path own = file.parent_path();
  const auto in_set = [&] {
    Folders folders;
    const auto add = [&](const Folders& more) { folders.insert(folders.end(), more.begin(), more.end()); };
    if (!roots.are_certain) add(folders_near(own));
    if (!roots.are_certain && is_called(own, kLabelFolders)) add(folders_near(own.parent_path()));
    for (const fs::path& root : roots.folders) {
      add(folders_near(root));
      if (!roots.are_certain) add(twins_of(root));
    }
    return folders;
  };
  // Outside the set, a folder must be named for photos, for a part or for the file. Any other may be private.
  const auto around_set = [&] {
    const std::string stem = lower_name(file.stem());
    Folders folders;
    for (const fs::path& folder : inner_folders({own.parent_path()})) {
      const std::string name = lower_name(folder);
      const bool is_part = name.starts_with("train") || name.starts_with("val") || name.starts_with("test");
      if (is_part || is_called(folder, kPhotoFolders) || stem.ends_with(name)) {
        std::ranges::copy(folders_near(folder), std::back_inserter(folders));
      }
    }
    return folders;
  };
  const std::vector<PhotoSearch::Tier> tiers{in_set, around_set};
  return select_listed(names, std::span(tiers).first(roots.are_certain ? 1 : 2), selection);
}

void select_parts_of_yolo(const fs::path& file, Selection& selection) {
  if (fs::file_size(file) > kMostDescriptionBytes) return;
  std::string root;
  std::optional<std::string> names;
  std::vector<std::string> parts;
  try {
    const YAML::Node keys = YAML::Load(read_text_file(file));
    if (!keys.IsMap()) return;
    for (const auto& entry : keys) {
      const fs::path key = entry.first.Scalar();
      const YAML::Node value = entry.second;
      if (is_called(key, "path")) root = portable(value.Scalar());
      if (is_called(key, "names")) names = portable(value.Scalar());
      if (!is_called(key, kParts)) continue;
      parts.push_back(portable(value.Scalar()));
      for (size_t index = 0; value.IsSequence() && index < std::min(value.size(), kMostPathsOfPart); ++index) {
        parts.push_back(portable(value[index].Scalar()));
      }
    }
  } catch (const YAML::Exception&) {
    return;
  }
  const fs::path own = file.parent_path();
  const auto follow = [&](const std::string& written) {
    const std::string place = written.empty() ? "" : locate(own, root, written);
    if (!place.empty()) keep_way(own, place, selection);
    return place.empty() ? fs::path() : normal_join(own, place);
  };
  if (names && has_ending(*names, ".txt .names .labels")) selection.add_file(follow(*names));
  for (const std::string& part : parts) {
    const fs::path path = follow(part);
    if (is_hidden(path.filename().native())) continue;
    if (is_folder(path)) select_yolo_folder(path, !names, selection);
    if (is_file(path) && has_ending(path.native(), ".txt")) select_yolo_list(path, own, selection);
  }
}

void select_labels_of_folder(const fs::path& folder, Selection& selection) {
  const std::vector<fs::directory_entry> entries = visible_entries(folder);
  if (std::ranges::any_of(entries, [](const fs::path& path) { return is_photo(path.native()); })) {
    const fs::path labels = labels_for(folder);
    if (labels != folder)
      selection.add_folder(labels, [](const std::string& name) { return has_ending(name, ".txt .xml"); });
    select_class_names(labels, selection);
  }
  for (const fs::path& path : entries) {
    if (is_called(path, kLabelFolders) && is_folder(path)) select_class_names(path, selection);
  }
}

}  // namespace traind::trainctl
