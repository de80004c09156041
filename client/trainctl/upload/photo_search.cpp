#include "client/trainctl/upload/photo_search.h"

#include <algorithm>

#include "client/trainctl/inputs.h"
#include "client/trainctl/upload/names.h"

namespace traind::trainctl {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostInnerFolders = 64;
constexpr size_t kMostEndings = 8;
constexpr int kMostLevelsUp = 3;

}  // namespace

PhotoSearch::Found PhotoSearch::find(const fs::path& folder, std::string name) {
  std::ranges::replace(name, '\\', '/');
  if (is_photo(name)) {
    for (const std::string& ending : kind_ == Kind::kBoxes ? endings_of_path(name) : std::vector{name}) {
      if (const fs::path photo = normal_join(folder, ending); is_file(photo)) return {ending, {photo}};
    }
    return {};
  }
  if (kind_ != Kind::kTable || name.empty()) return {};
  const fs::path stem = normal_join(folder, name);
  if (!is_folder(stem.parent_path())) return {};
  const auto [listing, is_new] = stems_.try_emplace(stem.parent_path());
  if (is_new) {
    for (const fs::path& path : visible_entries(stem.parent_path())) {
      if (is_photo(path.native())) listing->second.emplace(path.stem(), path.filename());
    }
  }
  Found found{name};
  for (auto [photo, end] = listing->second.equal_range(stem.filename()); photo != end; ++photo) {
    found.photos.push_back(stem.parent_path() / photo->second);
  }
  return found;
}

Folders PhotoSearch::choose(std::span<const Tier> tiers, std::span<const std::string> examples) {
  Folders best;
  int64_t most = 0;
  for (const Tier& tier : tiers) {
    Folders chosen;
    for (const fs::path& folder : tier()) {
      if (std::ranges::count(chosen, folder) > 0) continue;
      const auto is_there = [&](const std::string& name) { return !find(folder, name).photos.empty(); };
      const int64_t count = std::ranges::count_if(examples, is_there);
      if (count > 0 && 2 * count >= std::ssize(examples)) chosen.push_back(folder);
      if (count > most && is_photo(examples.back())) best = {folder};
      most = std::max(most, count);
      // Whole paths lead to the same photos from anywhere.
      if (!chosen.empty() && find(folder, examples.back()).written.starts_with('/')) return chosen;
    }
    if (!chosen.empty()) return chosen;
  }
  return best;
}

void PhotoSearch::select(const Folders& folders, const std::string& name, Selection& selection) {
  for (const fs::path& folder : folders) {
    const Found found = find(folder, name);
    if (!found.photos.empty()) keep_way(folder, found.written, selection);
    for (const fs::path& photo : found.photos) selection.add_file(photo);
  }
}

Folders inner_folders(const Folders& folders) {
  Folders all;
  for (const fs::path& folder : folders) {
    Folders inner;
    for (const fs::directory_entry& entry : visible_entries(folder)) {
      if (std::error_code unreadable; entry.is_directory(unreadable)) inner.push_back(entry.path());
    }
    std::ranges::stable_partition(inner, is_named_for_photos);
    inner.resize(std::min(inner.size(), kMostInnerFolders));
    all.insert(all.end(), inner.begin(), inner.end());
  }
  return all;
}

Folders folders_near(const fs::path& folder) {
  Folders all = inner_folders({folder});
  const Folders deeper = inner_folders(all);
  all.insert(all.begin(), folder);
  all.insert(all.end(), deeper.begin(), deeper.end());
  return all;
}

Folders twins_of(const fs::path& folder) {
  Folders all;
  fs::path above = folder;
  for (int level = 0; level < kMostLevelsUp && above.has_relative_path(); ++level, above = above.parent_path()) {
    for (const fs::path& twin : inner_folders({above.parent_path()})) {
      all.push_back(normal_join(twin, folder.lexically_relative(above)));
      if (level == 0) all.insert(all.end(), {twin / "images", twin / "data"});
    }
  }
  return all;
}

bool is_named_for_photos(const fs::path& folder) {
  const std::string name = lower_name(folder);
  return std::ranges::any_of(std::array{"image", "img", "photo", "pic", "jpeg"},
                             [&](const char* word) { return name.find(word) != std::string::npos; });
}

std::vector<std::string> endings_of_path(const std::string& path) {
  std::vector<std::string> endings;
  for (size_t slash = path.size(); slash > 0 && endings.size() < kMostEndings;) {
    slash = path.rfind('/', slash - 1);
    if (slash == std::string::npos || path.compare(slash + 1, 3, "../") == 0) break;
    if (slash + 1 < path.size() && path[slash + 1] != '/') endings.push_back(path.substr(slash + 1));
  }
  endings.push_back(path);
  std::ranges::reverse(endings);
  return endings;
}

void keep_way(const fs::path& folder, const std::string& written, Selection& selection) {
  if (written.starts_with('/')) return selection.keep_whole_paths();
  selection.keep_folder(folder);
  fs::path above = folder;
  for (const fs::path& name : fs::path(written).lexically_normal()) {
    if (name != "..") break;
    selection.keep_folder(above = above.parent_path());
  }
}

}  // namespace traind::trainctl
