#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "client/trainctl/upload/contents.h"

namespace traind::trainctl {

// Local files for one upload, in which they keep their places from the innermost folder that holds them all. Paths are
// absolute, and have no "." or "..".
class Selection {
 public:
  using Filter = std::function<bool(const std::string& name)>;

  // Without `hidden_links`, it refuses a link that leads into a hidden folder or to a hidden file.
  explicit Selection(bool hidden_links) : hidden_links_(hidden_links) {}

  // A file or a whole folder that the user has named, which may itself be hidden or a link.
  void add_named(const std::filesystem::path& path);
  // The folder's files that pass the filter, to any depth, but for the hidden ones.
  void add_folder(const std::filesystem::path& folder, const Filter& filter = nullptr);
  // Does nothing unless it is a regular file that is not hidden.
  void add_file(const std::filesystem::path& path);
  // The folder will be there, even if it is empty.
  void keep_folder(const std::filesystem::path& folder) { folders_.insert(folder); }
  // Has the files keep their whole paths, under kUploadedRoot.
  void keep_whole_paths() { keeps_whole_paths_ = true; }
  void merge(Selection other);

  Selection empty_like() const { return Selection(hidden_links_); }
  // Those of the files, sorted.
  std::vector<std::string> paths() const;
  std::filesystem::path root() const;
  // What follows "upload://NAME" in the name of a path that is selected. Empty for the root.
  std::string suffix_of(const std::filesystem::path& path) const;
  std::unique_ptr<Contents> contents(const Meter& meter) const;
  // For the user, about links that are broken or lead outside.
  const std::vector<std::string>& notes() const { return notes_; }

 private:
  // `above` has the real paths of the folder and of those that led to it.
  void walk(const std::filesystem::path& folder, const Filter& filter, std::vector<std::filesystem::path>& above);
  std::filesystem::path follow(const std::filesystem::path& link) const;
  void insert(const std::filesystem::path& file);
  void note(std::string text);

  bool hidden_links_;
  bool keeps_whole_paths_ = false;
  std::map<std::string, int64_t> sizes_;
  std::set<std::string> folders_;
  int64_t bytes_ = 0;
  std::vector<std::string> notes_;
};

// The folder's own entries that are not hidden, sorted. Empty if it cannot be listed.
std::vector<std::filesystem::directory_entry> visible_entries(const std::filesystem::path& folder);
bool is_folder(const std::filesystem::path& path);
bool is_file(const std::filesystem::path& path);
// `folder / path` without "." or "..", and without a final slash.
std::filesystem::path normal_join(const std::filesystem::path& folder, const std::filesystem::path& path);

}  // namespace traind::trainctl
