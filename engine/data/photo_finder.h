#pragma once

// Finding the photos that a list names, as people write their names.

#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "engine/data/source.h"

namespace traind {

// The photos in and below one folder. `source` must outlive this.
class PhotoFinder {
 public:
  PhotoFinder(const Source& source, std::filesystem::path folder) : source_(source), folder_(std::move(folder)) {}

  const std::filesystem::path& folder() const { return folder_; }
  // The photo's path from the folder, which is the same however it is written: with backslashes, with "./", as an
  // absolute path, or without its extension. The photo need not exist. Refuses a name that two photos have.
  std::string name_of(std::string_view written);
  bool finds(std::string_view written);
  // The most that its listings took.
  int64_t bytes() const;

 private:
  struct Photo {
    uint64_t stem_hash;
    std::string_view extension;
  };

  const std::vector<Photo>& photos_in(std::string_view inner);

  const Source& source_;
  std::filesystem::path folder_;
  // Only the folders in which a name lacks its extension are listed. Each listing is sorted.
  std::map<std::string, std::vector<Photo>, std::less<>> listings_;
  std::set<std::string> extensions_;
};

// Finds the folder in which the paths of the list at `list` start. `source` must outlive this.
class PhotoSearch {
 public:
  struct Result {
    PhotoFinder* finder = nullptr;
    int found = 0;
    // Another folder that is as likely, and has as many of the photos.
    std::optional<std::filesystem::path> rival;
  };

  // `root` is that folder, if it is given. But if it belongs to `other_list`, it is only one place to look: the photos
  // of two sets are often numbered alike.
  PhotoSearch(const Source& source, std::filesystem::path list, std::filesystem::path root,
              std::filesystem::path other_list);

  // The likeliest folder that has most of these photos, or else the one that has the most. Its finder lives as long as
  // this object.
  Result find(std::span<const std::string> names);
  int64_t bytes() const;

 private:
  using Folders = std::vector<std::filesystem::path>;

  PhotoFinder& finder_for(const std::filesystem::path& folder);
  const Folders& folders_in(const std::filesystem::path& folder);
  Folders named_like_list(Folders folders) const;

  const Source& source_;
  std::filesystem::path list_;
  std::filesystem::path root_;
  std::filesystem::path other_list_;
  std::map<std::filesystem::path, PhotoFinder> finders_;
  std::map<std::filesystem::path, Folders> inner_;
};

}  // namespace traind
