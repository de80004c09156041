#include "engine/data/photo_finder.h"

#include <algorithm>

#include "base/bucket_uri.h"
#include "base/error.h"
#include "engine/data/cells.h"
#include "engine/data/photo_set.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr size_t kNone = std::string::npos;
constexpr size_t kMostFoldersTried = 64;
constexpr int kMostLevelsUp = 3;
// Words that say what a folder or a list holds, and not which set it is.
constexpr std::string_view kPhotoWords = "image images img imgs photo photos picture pictures pics jpeg jpegimages";
constexpr std::string_view kListWords = "label labels annotation annotations classes data metadata list set";

bool is_named_for_photos(const fs::path& folder) {
  return std::ranges::any_of(words_in(folder.filename().native()),
                             [](const std::string& word) { return is_among(word, kPhotoWords); });
}

}  // namespace

std::string PhotoFinder::name_of(std::string_view written) {
  std::string name(written);
  std::ranges::replace(name, '\\', '/');
  if (name.starts_with('/') || name.find("./") != kNone || name.find("//") != kNone) {
    const fs::path whole = normal_path(joined_path(folder_, name));
    const fs::path relative = whole.lexically_relative(folder_);
    if ((name.starts_with('/') || is_bucket_uri(name)) && (relative.empty() || *relative.begin() == "..")) {
      name = normal_path(name);
    } else {
      name = relative.empty() ? whole : relative;
    }
  }
  if (has_photo_extension(name)) return name;
  const size_t start = name.rfind('/') + 1;  // 0 if there is no slash.
  const std::string_view path = name;
  const auto found =
      std::ranges::equal_range(photos_in(path.substr(0, start)), hash_of(path.substr(start)), {}, &Photo::stem_hash);
  if (found.size() > 1) {
    refuse("{0:?} could be {0}{1} or {0}{2}; write its extension", name, found[0].extension, found[1].extension);
  }
  return found.empty() ? name : name.append(found.front().extension);
}

bool PhotoFinder::finds(std::string_view written) {
  bool is_named = false;
  try {
    const std::string name = name_of(written);
    is_named = true;
    const File file = source_.open(joined_path(folder_, name));
    return has_photo_extension(name) || is_image(file);
  } catch (const Error& error) {
    return !is_named && error.code() == ErrorCode::kInvalidArgument;  // Then there are two.
  }
}

const std::vector<PhotoFinder::Photo>& PhotoFinder::photos_in(std::string_view inner) {
  if (const auto known = listings_.find(inner); known != listings_.end()) return known->second;
  std::vector<Photo>& photos = listings_[std::string(inner)];
  try {
    source_.visit(joined_path(folder_, inner), [&](const Source::Entry& entry) {
      if (entry.kind == Source::Kind::kFolder || !has_photo_extension(entry.name)) return;
      const size_t dot = entry.name.rfind('.');
      photos.push_back(
          {hash_of(std::string_view(entry.name).substr(0, dot)), *extensions_.insert(entry.name.substr(dot)).first});
    });
  } catch (const Error&) {
    photos.clear();  // Opening a photo in it tells why.
  }
  std::ranges::sort(photos, {}, [](const Photo& photo) { return std::pair(photo.stem_hash, photo.extension); });
  return photos;
}

int64_t PhotoFinder::bytes() const {
  constexpr int64_t kPerListing = 160;
  int64_t total = 0;
  // As a listing grew, its old copy was held too.
  for (const auto& [inner, photos] : listings_) total += kPerListing + inner.size() + 2 * photos.size() * sizeof(Photo);
  return total;
}

PhotoSearch::PhotoSearch(const Source& source, fs::path list, fs::path root, fs::path other_list)
    : source_(source), list_(std::move(list)), root_(std::move(root)), other_list_(std::move(other_list)) {}

PhotoFinder& PhotoSearch::finder_for(const fs::path& folder) {
  return finders_.try_emplace(folder, source_, folder).first->second;
}

const PhotoSearch::Folders& PhotoSearch::folders_in(const fs::path& folder) {
  const auto [entry, is_new] = inner_.try_emplace(folder);
  Folders& found = entry->second;
  if (!is_new) return found;
  try {
    source_.visit(folder, [&](const Source::Entry& one) {
      if (one.kind == Source::Kind::kFolder && one.name != "__MACOSX") found.push_back(folder / one.name);
    });
  } catch (const Error&) {
    found.clear();  // The job need not be allowed to list it.
  }
  std::ranges::sort(found, {}, [](const fs::path& one) { return std::pair(!is_named_for_photos(one), one); });
  found.resize(std::min(found.size(), kMostFoldersTried));
  return found;
}

// As "valid_images" is like "val.csv".
PhotoSearch::Folders PhotoSearch::named_like_list(Folders folders) const {
  const auto own_words = [](const fs::path& name) {
    std::vector<std::string> words = words_in(name.native());
    std::erase_if(words,
                  [](const std::string& word) { return is_among(word, kPhotoWords) || is_among(word, kListWords); });
    return words;
  };
  const auto are_alike = [](const std::string& one, const std::string& other) {
    return one == other || (std::min(one.size(), other.size()) >= 3 && one.front() > '9' &&
                            (one.starts_with(other) || other.starts_with(one)));
  };
  const std::vector<std::string> wanted = own_words(list_.stem());
  std::erase_if(folders, [&](const fs::path& folder) {
    return wanted.empty() || !std::ranges::equal(own_words(folder.filename()), wanted, are_alike);
  });
  return folders;
}

PhotoSearch::Result PhotoSearch::find(std::span<const std::string> names) {
  const fs::path own = list_.parent_path();
  const bool is_given = !root_.empty() && other_list_.empty();
  Result best{&finder_for(is_given ? root_ : own)};
  const auto has_most = [&](int found) { return 2 * found > std::ssize(names); };
  // Tries folders that are equally likely, and returns whether the search is over.
  const auto settles = [&](const Folders& folders) {
    for (const fs::path& folder : folders) {
      PhotoFinder& finder = finder_for(folder);
      const int found = std::ranges::count_if(names, [&](const std::string& name) { return finder.finds(name); });
      if (has_most(found) && has_most(best.found)) best.rival = folder;
      if (found > best.found && !best.rival) best = {&finder, found};
    }
    return has_most(best.found);
  };
  const auto for_photos = [](Folders folders) {
    std::erase_if(folders, std::not_fn(is_named_for_photos));
    return folders;
  };

  if (is_given) {
    settles({root_});
    return best;
  }
  if (!root_.empty()) {
    const fs::path other = other_list_.parent_path();
    if (settles(named_like_list(folders_in(own)))) return best;
    const fs::path step = root_.lexically_relative(other);
    if (own == other || (!step.empty() && *step.begin() != "..")) {
      const fs::path same_place = step == "." ? own : (own == other ? root_ : own / step);
      // As images/val is to images/train, or val/images to train/images.
      fs::path above = same_place;
      for (int level = 0; level < kMostLevelsUp && above != own && above.has_relative_path(); ++level) {
        Folders twins = named_like_list(folders_in(above.parent_path()));
        if (level > 0) {
          for (fs::path& twin : twins) twin /= same_place.lexically_relative(above);
        }
        if (settles(twins)) return best;
        above = above.parent_path();
      }
      if (settles({same_place})) return best;
    }
  }
  if (settles({own})) return best;
  const Folders& beside = folders_in(own);
  if (settles(named_like_list(beside)) || settles(for_photos(beside)) || settles(beside)) return best;
  Folders deeper;
  for (const Folders& likely : {named_like_list(beside), for_photos(beside)}) {
    for (const fs::path& folder : likely) std::ranges::copy(folders_in(folder), std::back_inserter(deeper));
  }
  std::ranges::sort(deeper);
  deeper.erase(std::unique(deeper.begin(), deeper.end()), deeper.end());
  if (settles(named_like_list(deeper)) || settles(deeper) || (!root_.empty() && settles({root_}))) return best;
  if (!settles({own.parent_path()})) settles(for_photos(folders_in(own.parent_path())));
  return best;
}

int64_t PhotoSearch::bytes() const {
  int64_t total = 0;
  for (const auto& [folder, finder] : finders_) total += finder.bytes();
  return total;
}

}  // namespace traind
