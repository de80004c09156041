#include "server/uploads/blob_store.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "base/sha256.h"
#include "base/text.h"
#include "server/store/state_folder.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kBlockBytes = 256 << 10;

std::optional<struct stat> status_of(const fs::path& path) {
  struct stat status{};
  return ::lstat(path.c_str(), &status) == 0 ? std::optional(status) : std::nullopt;
}

BlobStore::Time modified(const struct stat& status) {
  return BlobStore::Time(std::chrono::seconds(status.st_mtim.tv_sec) +
                         std::chrono::nanoseconds(status.st_mtim.tv_nsec));
}

// Returns the file's size.
int64_t add_file(Sha256& hash, const File& file) {
  const int64_t end = file.size();
  std::string block;
  for (int64_t offset = 0; offset < end; offset += kBlockBytes) {
    block.resize(std::min(kBlockBytes, end - offset));
    file.read_at(offset, std::as_writable_bytes(std::span(block)));
    hash.add(block);
  }
  return end;
}

// Another call may have removed it.
void discard(const fs::path& path) {
  std::error_code absent;
  fs::remove(path, absent);
}

}  // namespace

struct BlobStore::Partial {
  std::mutex mutex;
  std::optional<File> file;
  Sha256 hash;
  int64_t size = 0;
  std::atomic<bool> is_over = false;
};

BlobStore::Writer::Writer(BlobStore& store, BlobName name, int64_t bytes)
    : store_(store), name_(std::move(name)), bytes_(bytes) {
  const std::lock_guard lock(store_.mutex_);
  std::weak_ptr<Partial>& shared = store_.partials_[name_.sha256 + name_.owner];
  partial_ = shared.lock();
  if (!partial_ || partial_->is_over) shared = partial_ = std::make_shared<Partial>();
}

BlobStore::Writer::~Writer() {
  const std::lock_guard lock(store_.mutex_);
  partial_.reset();
  const auto shared = store_.partials_.find(name_.sha256 + name_.owner);
  if (shared != store_.partials_.end() && shared->second.expired()) store_.partials_.erase(shared);
}

bool BlobStore::Writer::write(int64_t offset, std::string_view data) {
  Partial& partial = *partial_;
  const std::lock_guard lock(partial.mutex);
  if (partial.is_over) return true;
  const fs::path draft = store_.partial_path(name_);
  if (!partial.file) {
    partial.is_over = store_.find(name_).has_value();
    if (partial.is_over) return true;
    fs::create_directories(draft.parent_path());
    File file = File::open(draft, O_RDWR | O_CREAT, 0600);
    partial.hash = Sha256();
    partial.size = add_file(partial.hash, file);
    partial.file = std::move(file);
  }
  if (offset > partial.size) return true;
  data.remove_prefix(std::min<size_t>(partial.size - offset, data.size()));
  partial.file->write_at(partial.size, std::as_bytes(std::span(data)));
  partial.hash.add(data);
  partial.size += std::ssize(data);
  if (partial.size < bytes_) return true;

  const bool matches = partial.hash.finish() == name_.sha256;
  std::error_code released;  // Then the blob is missing, and is asked for again.
  if (matches) {
    fs::rename(draft, store_.path(name_), released);
  } else {
    discard(draft);
  }
  partial.is_over = true;
  return matches;
}

fs::path BlobStore::path(const BlobName& name) const {
  return folder_ / name.sha256.substr(0, 2) / (name.sha256 + "-" + name.owner);
}

std::optional<int64_t> BlobStore::find(const BlobName& name) const {
  const fs::path place = path(name);
  const auto status = status_of(place);
  if (!status) return std::nullopt;
  if (status->st_nlink > 1) return status->st_size;
  if (modified(*status) < started_) {
    Sha256 hash;
    add_file(hash, File::open(place, O_RDONLY));
    if (hash.finish() != name.sha256) discard(place);
  }
  return touch(place) ? std::optional(status->st_size) : std::nullopt;
}

int64_t BlobStore::received_bytes(const BlobName& name) const {
  const auto status = status_of(partial_path(name));
  return status ? status->st_size : 0;
}

std::optional<std::string> BlobStore::read(const BlobName& name, int64_t most_bytes) const {
  const std::optional<int64_t> bytes = find(name);
  if (!bytes) return std::nullopt;
  if (*bytes > most_bytes) refuse("the blob {} is over {}, which is the limit", name.sha256, format_bytes(most_bytes));
  std::string contents = File::open(path(name), O_RDONLY).read_all();
  if (Sha256::of(contents) == name.sha256) return contents;
  discard(path(name));
  return std::nullopt;
}

void BlobStore::put(const BlobName& name, const fs::path& file) const {
  fs::create_directories(path(name).parent_path());
  fs::rename(file, path(name));
  discard(file);  // Renaming does nothing if both are links to one file.
}

void BlobStore::link(const BlobName& name, const fs::path& target, const std::function<void()>& before_copy) const {
  std::error_code error;
  fs::create_hard_link(path(name), target, error);
  if (error == std::errc::no_such_file_or_directory) {
    fail(ErrorCode::kFailedPrecondition, "a file of the upload was deleted meanwhile; send the upload again");
  }
  if (error != std::errc::too_many_links) {
    if (error) throw fs::filesystem_error("cannot link", target, error);
    return;
  }
  before_copy();
  fs::copy_file(path(name), target);
  // Other uploads will trust the copy before this one is synced.
  File::open(target, O_RDONLY).sync();
  discard(path(name));
  fs::create_hard_link(target, path(name), error);  // If another call was quicker, its copy serves as well.
}

void BlobStore::release(const BlobName& name, std::span<const std::string> owners) const {
  discard(partial_path(name));
  const auto status = status_of(path(name));
  if (!status) return;
  if (status->st_nlink == 1) return discard(path(name));
  if (status->st_nlink > owners.size()) return;
  std::vector<fs::path> names;
  for (const std::string& owner : owners) {
    fs::path other = path({owner, name.sha256});
    if (const auto found = status_of(other); found && found->st_ino == status->st_ino)
      names.push_back(std::move(other));
  }
  if (names.size() == status->st_nlink) std::ranges::for_each(names, discard);
}

void BlobStore::remove_unused(Time before, const std::stop_token& stop) const {
  for (const fs::path& shelf : entries_of(folder_)) {
    std::map<ino_t, std::vector<fs::path>> names;
    for (const fs::directory_entry& entry : fs::directory_iterator(shelf)) {
      if (stop.stop_requested()) return;
      const auto status = status_of(entry.path());
      if (!status || modified(*status) >= before) continue;
      std::vector<fs::path>& links = names[status->st_ino];
      links.push_back(entry.path());
      if (links.size() == status->st_nlink) std::ranges::for_each(links, discard);
    }
  }
}

std::optional<BlobStore::Time> modification_time(const fs::path& path) {
  const auto status = status_of(path);
  return status ? std::optional(modified(*status)) : std::nullopt;
}

bool touch(const fs::path& path) { return ::utimensat(AT_FDCWD, path.c_str(), nullptr, 0) == 0; }

}  // namespace traind
