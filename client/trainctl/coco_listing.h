#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace traind::trainctl {

// The photos and the categories of a COCO annotation file. Its boxes are passed over, however many they are.
class CocoListing {
 public:
  struct Entry {
    // As JSON, since some tools write ids as text.
    std::string id;
    // A photo's file_name, or a category's name.
    std::string name;
  };

  // How some photos are listed.
  struct Matches {
    // For each photo. Null if it is not listed, or if its entry cannot be told.
    std::vector<const Entry*> images;
    int64_t count = 0;
    // The folders and file names that the entries share with the photos' paths, in all.
    int64_t shared_parts = 0;
  };

  // Unset unless the file is a JSON object with a list of `images` that have an `id` and a `file_name`.
  static std::optional<CocoListing> read(const std::filesystem::path& path);
  // Refuses any other file.
  static CocoListing require(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  const std::vector<Entry>& images() const { return images_; }
  std::vector<Entry> read_categories() const;

  // An entry goes to the photo whose path shares the longest ending with its file_name. The paths are absolute.
  Matches match(std::span<const std::filesystem::path> photos) const;

  // Looks for the listed photos near the file. Refuses if there is none, and warns of those that are missing.
  std::vector<std::string> find_photos() const;

 private:
  CocoListing(std::filesystem::path path, std::vector<Entry> images)
      : path_(std::move(path)), images_(std::move(images)) {}

  std::filesystem::path path_;
  std::vector<Entry> images_;
};

// In Unicode's NFC, as names are compared. macOS stores a letter and its accent apart.
std::string composed(const std::string& name);

}  // namespace traind::trainctl
