#include "client/trainctl/upload/selection.h"

#include <algorithm>

#include "base/error.h"
#include "base/upload_uri.h"
#include "client/trainctl/upload/names.h"

namespace traind::trainctl {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostNotes = 5;

bool holds(const fs::path& folder, const fs::path& path) {
  return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first == folder.end();
}

}  // namespace

void Selection::add_named(const fs::path& path) {
  if (is_folder(path)) return add_folder(path);
  if (!fs::exists(path)) refuse("{}: there is no such file or folder", path.string());
  insert(path);
}

void Selection::add_folder(const fs::path& folder, const Filter& filter) {
  std::vector<fs::path> above{fs::canonical(folder)};
  walk(folder, filter, above);
}

void Selection::walk(const fs::path& folder, const Filter& filter, std::vector<fs::path>& above) {
  keep_folder(folder);
  check_upload_size(std::ssize(folders_), 0);
  std::error_code unreadable;
  const fs::directory_iterator entries(folder, unreadable);
  if (unreadable) refuse("cannot list {}: {}", folder.string(), unreadable.message());
  for (const fs::directory_entry& entry : entries) {
    const fs::path& path = entry.path();
    const std::string name = path.filename();
    if (is_hidden(name)) continue;
    if (std::error_code absent; entry.is_symlink() && !entry.exists(absent)) {
      note(fmt::format("{} is a broken link, and is left out", path.string()));
      continue;
    }
    if (filter && !entry.is_directory() && !filter(name)) continue;
    const fs::path real = entry.is_symlink() ? follow(path) : above.back() / name;
    if (entry.is_symlink() && entry.is_directory()) {
      if (std::ranges::any_of(above, [&](const fs::path& one) { return holds(real, one); })) {
        refuse("the link {} leads to {}, which holds it; remove the link", path.string(), real.string());
      }
    }
    if (entry.is_symlink() && !holds(above.front(), real)) {
      note(fmt::format("the link {} is sent as what it leads to, {}", path.string(), real.string()));
    }
    if (entry.is_directory()) {
      above.push_back(real);
      walk(path, filter, above);
      above.pop_back();
    } else {
      insert(path);
    }
  }
}

fs::path Selection::follow(const fs::path& link) const {
  fs::path real = fs::canonical(link);
  for (const fs::path& name : real.lexically_relative(fs::canonical(link.parent_path()))) {
    if (hidden_links_ || name == "." || name == ".." || !is_hidden(name.native())) continue;
    refuse("the link {} leads to {}, which is hidden; remove the link, or give --hidden-links to send that too",
           link.string(), real.string());
  }
  return real;
}

void Selection::add_file(const fs::path& path) {
  if (is_hidden(path.filename().native()) || !is_file(path)) return;
  if (fs::is_symlink(path)) follow(path);
  insert(path);
}

void Selection::insert(const fs::path& file) {
  std::error_code irregular;
  const auto bytes = static_cast<int64_t>(fs::file_size(file, irregular));
  if (irregular) refuse("{} is neither a file nor a folder", file.string());
  if (sizes_.emplace(file, bytes).second) bytes_ += bytes;
  check_upload_size(std::ssize(sizes_), bytes_);
}

void Selection::note(std::string text) {
  if (notes_.size() <= kMostNotes) notes_.push_back(notes_.size() < kMostNotes ? std::move(text) : "and so are others");
}

void Selection::merge(Selection other) {
  keeps_whole_paths_ = keeps_whole_paths_ || other.keeps_whole_paths_;
  sizes_.merge(other.sizes_);
  folders_.merge(other.folders_);
  bytes_ += other.bytes_;
  for (const auto& [shared, bytes] : other.sizes_) bytes_ -= bytes;
  check_upload_size(std::ssize(sizes_), bytes_);
  for (std::string& text : other.notes_) note(std::move(text));
}

std::vector<std::string> Selection::paths() const {
  std::vector<std::string> all;
  all.reserve(sizes_.size());
  for (const auto& [path, bytes] : sizes_) all.push_back(path);
  return all;
}

fs::path Selection::root() const {
  if (keeps_whole_paths_) return "/";
  std::vector<fs::path> places(folders_.begin(), folders_.end());
  if (!sizes_.empty()) {
    for (const fs::path file : {sizes_.begin()->first, sizes_.rbegin()->first}) places.push_back(file.parent_path());
  }
  fs::path common = places.empty() ? "/" : places.front();
  for (const fs::path& place : places) {
    while (!holds(common, place)) common = common.parent_path();
  }
  return common;
}

std::string Selection::suffix_of(const fs::path& path) const {
  const fs::path inside = path.lexically_relative(root());
  return (keeps_whole_paths_ ? fmt::format("/{}", kUploadedRoot) : "") + (inside == "." ? "" : "/" + inside.string());
}

std::unique_ptr<Contents> Selection::contents(const Meter& meter) const {
  const fs::path top = root();
  const size_t start = (top / "").native().size();
  const std::string prefix = keeps_whole_paths_ ? fmt::format("{}/", kUploadedRoot) : "";
  std::vector<ListedFile> files;
  files.reserve(sizes_.size() + folders_.size());
  for (const auto& [path, bytes] : sizes_) files.push_back({.path = prefix + path.substr(start), .bytes = bytes});
  for (const std::string& folder : folders_) {
    if (folder.size() > start) files.push_back({.path = prefix + folder.substr(start) + '/'});
  }
  if (sizes_.empty()) refuse("{} has no files, or only hidden ones", top.string());
  return local_contents(top, prefix, std::move(files), meter);
}

std::vector<fs::directory_entry> visible_entries(const fs::path& folder) {
  std::error_code unreadable;
  std::vector<fs::directory_entry> entries(fs::directory_iterator(folder, unreadable), fs::directory_iterator());
  std::erase_if(entries, [](const fs::directory_entry& entry) { return is_hidden(entry.path().filename().native()); });
  std::ranges::sort(entries);
  return entries;
}

bool is_folder(const fs::path& path) {
  std::error_code absent;
  return fs::is_directory(path, absent);
}

bool is_file(const fs::path& path) {
  std::error_code absent;
  return fs::is_regular_file(path, absent);
}

fs::path normal_join(const fs::path& folder, const fs::path& path) {
  const fs::path whole = (folder / path).lexically_normal();
  return whole.has_filename() ? whole : whole.parent_path();
}

}  // namespace traind::trainctl
