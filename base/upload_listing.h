#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/sha256.h"

// The listing of an upload, which CreateUploadRequest describes. Its hash is the upload's name.
namespace traind {

// The Python client has the same limits.
inline constexpr int kMaxListedFiles = 4'000'000;
inline constexpr int64_t kMaxListedBytes = int64_t{4} << 40;
inline constexpr int kMaxListingPages = 10'000;
inline constexpr size_t kMaxListingPageBytes = 1 << 20;

struct ListedFile {
  // That of an empty folder ends in a slash.
  std::string path;
  std::string sha256;
  int64_t bytes = 0;

  bool is_folder() const { return path.ends_with('/'); }
};

// Refuses a file's path that could lead out of its folder, or that a file system could not hold.
void check_upload_path(std::string_view path);
// Refuses totals that are past the limits.
void check_upload_size(int64_t files, int64_t bytes);

// Takes a listing's entries in order, and refuses any that a folder could not hold beside those before it.
class Listing {
 public:
  void add(const ListedFile& file);
  // Adds a page's entries, and calls `take` with each once it has been checked.
  void add_page(std::string_view page, const std::function<void(const ListedFile&)>& take);
  // The NAME of "upload://NAME". Refuses a listing without files.
  std::string finish();

  int files() const { return files_; }
  int folders() const { return folders_; }
  int64_t bytes() const { return bytes_; }

 private:
  Sha256 hash_;
  // The last path, after the earlier ones that it starts with.
  std::vector<std::string> prefixes_;
  int files_ = 0;
  int folders_ = 0;
  int64_t bytes_ = 0;
};

// Cuts a sorted listing into pages, at places that depend on the paths there. So a change alters few pages.
class PageCutter {
 public:
  explicit PageCutter(size_t entries);

  void add(const ListedFile& file);
  std::vector<std::string> finish() { return std::move(pages_); }

 private:
  uint32_t mask_;
  bool is_page_open_ = false;
  std::vector<std::string> pages_;
};

}  // namespace traind
