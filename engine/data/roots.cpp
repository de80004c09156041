#include "engine/data/roots.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>
#include <system_error>

#include "base/bucket_uri.h"
#include "base/error.h"
#include "base/upload_uri.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

std::string link_to(const File& file) { return fmt::format("/proc/self/fd/{}", file.descriptor()); }

[[noreturn]] void fail_to_read(const fs::path& path) {
  const int error = errno;
  fail(error == EACCES ? ErrorCode::kPermissionDenied : ErrorCode::kInternal, "cannot read {}: {}", path.string(),
       std::generic_category().message(error));
}

struct stat status_of(const File& file) {
  struct stat status{};
  if (::fstat(file.descriptor(), &status) != 0) fail_to_read(file.path());
  return status;
}

Source::Kind kind_of(const struct stat& status, const fs::path& folder, const std::string& name) {
  if (S_ISREG(status.st_mode)) return Source::Kind::kFile;
  if (S_ISDIR(status.st_mode)) return Source::Kind::kFolder;
  refuse("{} is a FIFO, a socket or a device; only regular files are read", (folder / name).string());
}

bool holds(const fs::path& outer, const fs::path& inner) {
  return std::mismatch(outer.begin(), outer.end(), inner.begin(), inner.end()).first == outer.end();
}

bool holds_folder(const File& file) {
  return kind_of(status_of(file), {}, file.path().string()) == Source::Kind::kFolder;
}

// Only the folder's place is checked, so its files must be no links.
class LocalFolder final : public Source::Folder {
 public:
  explicit LocalFolder(File place, std::vector<std::string> hidden = {})
      : place_(std::move(place)), hidden_(std::move(hidden)) {}

  std::optional<File> open(const char* name) const override {
    if (std::strchr(name, '/') != nullptr || std::ranges::count(hidden_, name) > 0) return std::nullopt;
    // A FIFO that was swapped in since the listing must not make this wait.
    const int descriptor =
        ::openat(place_.descriptor(), name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY);
    if (descriptor < 0) return std::nullopt;
    File file(descriptor, place_.path() / name);
    if (!S_ISREG(status_of(file).st_mode)) return std::nullopt;
    return file;
  }

 private:
  File place_;
  std::vector<std::string> hidden_;
};

}  // namespace

DataRoots::DataRoots(const std::vector<fs::path>& roots, fs::path uploads, std::shared_ptr<const Source> buckets)
    : uploads_(std::move(uploads)), buckets_(std::move(buckets)) {
  for (const fs::path& root : roots) {
    if (is_remote(root)) continue;
    std::error_code unreadable;  // One that is absent stays, so that its files are called absent too.
    if (fs::path real = fs::weakly_canonical(root, unreadable); !unreadable) roots_.push_back(std::move(real));
  }
}

bool DataRoots::is_remote(const fs::path& path) const { return is_bucket_uri(path.native()); }

const Source& DataRoots::buckets_for(const fs::path& path) const {
  if (!buckets_) {
    fail(ErrorCode::kPermissionDenied,
         "{} is in no bucket that is a data root; start traind with a --data-root that holds it", path.string());
  }
  return *buckets_;
}

std::shared_ptr<const void> DataRoots::prefetch(const fs::path& path, int64_t offset, int64_t bytes) const {
  return is_remote(path) ? buckets_for(path).prefetch(path, offset, bytes) : nullptr;
}

bool DataRoots::is_allowed(const fs::path& real) const {
  return std::ranges::any_of(roots_, [&](const fs::path& root) {
    const auto covers = [&](const fs::path& hidden) { return holds(root, hidden) && holds(hidden, real); };
    return holds(root, real) && std::ranges::none_of(hidden_, covers);
  });
}

std::vector<std::string> DataRoots::hidden_in(const File& folder) const {
  std::vector<std::string> names;
  if (hidden_.empty()) return names;
  const fs::path real = fs::read_symlink(link_to(folder));
  for (const fs::path& hidden : hidden_) {
    if (hidden.parent_path() == real) names.push_back(hidden.filename());
  }
  return names;
}

void DataRoots::require_inside(const fs::path& named, const fs::path& real) const {
  if (is_allowed(real)) return;
  if (std::ranges::any_of(roots_, [&](const fs::path& root) { return holds(root, real); })) {
    fail(ErrorCode::kPermissionDenied, "{} leads to the daemon's own files, which only the admin's jobs may read",
         named.string());
  }
  std::string roots;
  for (const fs::path& root : roots_) roots += (roots.empty() ? "" : ", ") + root.string();
  fail(ErrorCode::kPermissionDenied,
       "{} leads outside the data roots ({}); move it there, or start traind with a --data-root that holds it",
       named.string(), roots.empty() ? "there are none" : roots);
}

// An upload holds no links, so its paths mean what they say.
File DataRoots::locate_upload(const fs::path& uri) const {
  const std::string_view name = upload_name(uri.native());
  if (std::error_code unreadable; name.empty() || uploads_.empty() || !fs::exists(uploads_ / name, unreadable)) {
    fail(ErrorCode::kNotFound,
         "there is no {}; an upload serves only those who have sent it, and one that no job names is kept for a week",
         uri.string());
  }
  const fs::path inside = fs::path(uri.native().substr(kUploadScheme.size() + name.size())).relative_path();
  const fs::path normal = inside.lexically_normal();
  if (!normal.empty() && *normal.begin() == "..") {
    fail(ErrorCode::kPermissionDenied, "{} leads outside its upload", uri.string());
  }
  const int descriptor = ::open((uploads_ / name / normal).c_str(), O_PATH | O_CLOEXEC);
  if (descriptor < 0 && (errno == ENOENT || errno == ENOTDIR || errno == ENAMETOOLONG)) {
    fail(ErrorCode::kNotFound, "{}{} has no {}", kUploadScheme, name, normal.string());
  }
  if (descriptor < 0) fail_to_read(uri);
  return {descriptor, uri};
}

// O_PATH does not open the file, so it neither waits on a FIFO nor wakes a device.
File DataRoots::locate(const fs::path& path) const {
  if (!path.empty() && *path.begin() == "upload:") {
    // A format that normalises its paths leaves one slash of the two.
    const size_t name = std::min(path.native().find_first_not_of('/', path.native().find('/')), path.native().size());
    return locate_upload(std::string(kUploadScheme) + path.native().substr(name));
  }
  File place;
  try {
    place = File::open(path, O_PATH);
  } catch (const Error&) {
    // Whether a path outside the roots exists is not the caller's to learn.
    std::error_code unresolved;
    const fs::path real = fs::weakly_canonical(path, unresolved);
    require_inside(path, unresolved ? path.lexically_normal() : real);
    throw;
  }
  require_inside(path, fs::read_symlink(link_to(place)));
  return place;
}

File DataRoots::open(const fs::path& path) const {
  if (is_remote(path)) return buckets_for(path).open(path);
  const File place = locate(path);
  if (holds_folder(place)) refuse("{} is a folder, where a file is needed", path.string());
  const int descriptor = ::open(link_to(place).c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) fail_to_read(path);
  return {descriptor, path};
}

bool DataRoots::is_folder(const fs::path& path) const {
  return is_remote(path) ? buckets_for(path).is_folder(path) : holds_folder(locate(path));
}

std::unique_ptr<Source::Folder> DataRoots::open_folder(const fs::path& path) const {
  if (is_remote(path) && buckets_) return buckets_->open_folder(path);
  try {
    File place = locate(path);
    std::vector<std::string> hidden = hidden_in(place);
    return std::make_unique<LocalFolder>(std::move(place), std::move(hidden));
  } catch (const Error&) {
    return std::make_unique<LocalFolder>(File());  // No file opens in it.
  }
}

Source::Absence DataRoots::why_absent(const fs::path& file, const fs::path& set) const {
  if (is_remote(file)) return buckets_for(file).why_absent(file, set);
  if (!file.empty() && *file.begin() == "upload:") {
    try {
      locate(set);
      return Absence::kDeleted;
    } catch (const Error&) {
      return Absence::kOutOfReach;
    }
  }
  std::error_code absent;
  if (fs::is_empty(set, absent) || absent || fs::exists(file, absent)) return Absence::kOutOfReach;
  return fs::is_symlink(file, absent) ? Absence::kBrokenLink : Absence::kDeleted;
}

void DataRoots::visit(const fs::path& folder, const std::function<void(Entry)>& take) const {
  if (is_remote(folder)) return buckets_for(folder).visit(folder, take);
  const File place = locate(folder);
  if (!holds_folder(place)) refuse("{} is a file, where a folder is needed", folder.string());
  const std::unique_ptr<DIR, int (*)(DIR*)> stream(::opendir(link_to(place).c_str()), ::closedir);
  if (!stream) fail_to_read(folder);
  const std::vector<std::string> hidden = hidden_in(place);

  for (const dirent* found = nullptr; errno = 0, (found = ::readdir(stream.get())) != nullptr;) {
    std::string name = found->d_name;
    if (name.starts_with('.') || std::ranges::count(hidden, name) > 0) continue;
    struct stat status{};
    if (::fstatat(place.descriptor(), name.c_str(), &status, AT_SYMLINK_NOFOLLOW) != 0) {
      if (errno == ENOENT) continue;  // It was deleted after it was listed.
      fail_to_read(folder / name);
    }
    if (S_ISLNK(status.st_mode)) {
      if (::fstatat(place.descriptor(), name.c_str(), &status, 0) != 0) {
        take({std::move(name), Kind::kBrokenLink, 0});
        continue;
      }
      status = status_of(locate(folder / name));
    }
    const Kind kind = kind_of(status, folder, name);
    take({std::move(name), kind, status.st_size});
  }
  if (errno != 0) fail_to_read(folder);
}

}  // namespace traind
