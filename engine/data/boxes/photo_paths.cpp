#include "engine/data/boxes/photo_paths.h"

#include <algorithm>
#include <climits>
#include <unordered_map>

#include "base/bucket_uri.h"
#include "base/error.h"
#include "engine/data/boxes/layout.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr size_t kPhotosTried = 16;
constexpr size_t kMostEndings = 8;

struct Start {
  fs::path folder;
  bool takes_endings = false;
  size_t found = 0;
};

std::optional<fs::path> find_photo(const Source& source, const Start& start, std::string_view written) {
  for (const std::string_view ending : start.takes_endings ? path_endings(written) : std::vector{written}) {
    if (fs::path path = normal_path(joined_path(start.folder, ending)); finds_file(source, path)) return path;
  }
  return std::nullopt;
}

Start choose_start(const Source& source, const FolderGroups& groups, std::span<const std::string> paths) {
  const size_t tried = std::min(paths.size(), kPhotosTried);
  const auto find_some = [&](const Start& start) {
    std::vector<fs::path> found;
    for (size_t index = 0; index < tried; ++index) {
      if (auto path = find_photo(source, start, paths[index * paths.size() / tried])) found.push_back(std::move(*path));
    }
    return found;
  };
  Start best;
  std::vector<fs::path> best_found;
  for (const bool takes_endings : {false, true}) {
    for (const std::vector<fs::path>& group : groups) {
      for (const fs::path& folder : group) {
        std::vector<fs::path> found = find_some({folder, takes_endings});
        if (2 * found.size() > tried && found.size() == best.found && found != best_found) {
          refuse("its photos could be those in {} or those in {}; set data.root to the folder that is meant",
                 best.folder.string(), folder.string());
        }
        if (found.size() <= best.found) continue;
        best = {folder, takes_endings, found.size()};
        best_found = std::move(found);
      }
      if (2 * best.found > tried) return best;
    }
  }
  return best;
}

std::string_view folder_in(std::string_view path) { return path.substr(0, path.rfind('/') + 1); }

}  // namespace

std::string portable_path(std::string_view written) {
  if (written.empty() || written.size() >= PATH_MAX || written.find('\0') != std::string_view::npos) {
    refuse("{:?} is no path", written.substr(0, NAME_MAX));
  }
  std::string path(written);
  std::ranges::replace(path, '\\', '/');
  return path;
}

std::vector<std::string_view> path_endings(std::string_view path) {
  std::vector<std::string_view> endings;
  for (size_t slash = path.size(); slash > 0 && endings.size() < kMostEndings;) {
    slash = path.rfind('/', slash - 1);
    if (slash == std::string_view::npos) break;
    const std::string_view ending = path.substr(slash + 1);
    if (ending.starts_with("../")) break;
    if (!ending.empty() && !ending.starts_with('/')) endings.push_back(ending);
  }
  endings.push_back(path);
  std::ranges::reverse(endings);
  return endings;
}

void locate_photos(const ScanRequest& request, const FolderGroups& groups, std::span<std::string> paths) {
  if (paths.empty()) return;
  const Start start = choose_start(request.source, groups, paths);
  if (start.found == 0) {
    fail(request.has_checkpoint ? ErrorCode::kUnavailable : ErrorCode::kInvalidArgument,
         "found none of its photos, such as {:?}; put them beside it or in images/, within the data roots, or for a "
         "COCO file set data.root to their folder",
         paths.front());
  }
  // One photo that is found tells where the others of its folder are, whether they are there or not.
  std::unordered_map<std::string, std::string> folders;
  for (const std::string& path : paths) {
    const std::string written(folder_in(path));
    if (folders.contains(written)) continue;
    if (const auto found = find_photo(request.source, {start.folder, true}, path)) {
      folders.emplace(written, folder_in(found->native()));
    }
  }
  // The hash of each path as it was written, by that of the photo's own.
  std::unordered_map<uint64_t, uint64_t> origins;
  for (std::string& path : paths) {
    const std::string written(folder_in(path));
    const auto [folder, is_new] = folders.try_emplace(written);
    if (is_new) folder->second = normal_path(joined_path(start.folder, start.takes_endings ? "" : written));
    std::string own = folder->second + path.substr(written.size());
    const uint64_t origin = hash_of(path.starts_with("./") ? path.substr(2) : path);
    if (folders.size() > 1 && origins.try_emplace(hash_of(own), origin).first->second != origin) {
      refuse("{:?} and another of its paths both lead to {}; put each photo where its path says", path, own);
    }
    path = std::move(own);
  }
}

}  // namespace traind
