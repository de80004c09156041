#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "client/trainctl/upload/selection.h"

namespace traind::trainctl {

using Folders = std::vector<std::filesystem::path>;

// Finds the photos that a list names, in the places where the daemon looks for them. Where several places are as
// likely, it takes the photos of all, and so leaves the choice to the daemon.
class PhotoSearch {
 public:
  // In a table, a name may lack its extension. In the other lists, a path may start with another computer's folders.
  enum class Kind { kTable, kBoxes };
  // Folders that are equally likely. They are listed only if all the likelier ones have failed.
  using Tier = std::function<Folders()>;

  explicit PhotoSearch(Kind kind) : kind_(kind) {}

  // The folders of the first tier in which one has at least half of the examples, or else the folder that has most.
  Folders choose(std::span<const Tier> tiers, std::span<const std::string> examples);
  // Selects what the name means in each folder.
  void select(const Folders& folders, const std::string& name, Selection& selection);

 private:
  struct Found {
    // The name, or the end of it that was found.
    std::string written;
    std::vector<std::filesystem::path> photos;
  };

  Found find(const std::filesystem::path& folder, std::string name);

  Kind kind_;
  // The photos of each folder that was listed, by their stems.
  std::map<std::filesystem::path, std::multimap<std::string, std::string>> stems_;
};

// A few of each folder's own folders, those that are named for photos first.
Folders inner_folders(const Folders& folders);
// The folder, its own folders, and theirs.
Folders folders_near(const std::filesystem::path& folder);
// Those that are to another part of a set what this one is to its own: images/val for images/train, val/images for
// train/images.
Folders twins_of(const std::filesystem::path& folder);
bool is_named_for_photos(const std::filesystem::path& folder);

// "a/b/c.jpg", "b/c.jpg" and "c.jpg".
std::vector<std::string> endings_of_path(const std::string& path);
// Has the selection hold all that the written path passes through from `folder`.
void keep_way(const std::filesystem::path& folder, const std::string& written, Selection& selection);

}  // namespace traind::trainctl
