#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stop_token>
#include <string>

namespace traind {

// One owner's blob. `owner` is a key that is safe in a file's name.
struct BlobName {
  std::string owner;
  std::string sha256;
};

// Files that are named by their SHA-256 and their sender, so that a hash gives nobody what another has sent. Uploads
// are made of hard links to them, and a blob without such a link is loose. Thread-safe.
//
// Nothing here is synced. A blob that an upload holds was synced with it, and a loose one from before the daemon's
// start is hashed again before it is trusted.
class BlobStore {
  struct Partial;

 public:
  using Time = std::chrono::system_clock::time_point;

  // Appends to one blob. Several writers of the same blob share its file, and each byte is taken from the first.
  class Writer {
   public:
    Writer(BlobStore& store, BlobName name, int64_t bytes);
    Writer(const Writer&) = delete;
    ~Writer();

    // Returns false if this completed the blob, and it was dropped for having another hash. Bytes that would leave a
    // gap are ignored.
    bool write(int64_t offset, std::string_view data);

   private:
    BlobStore& store_;
    BlobName name_;
    int64_t bytes_;
    std::shared_ptr<Partial> partial_;
  };

  explicit BlobStore(std::filesystem::path folder) : folder_(std::move(folder)) {}

  std::filesystem::path path(const BlobName& name) const;
  // The size of a whole blob. A loose one counts as new again.
  std::optional<int64_t> find(const BlobName& name) const;
  // How much of an unfinished blob has arrived.
  int64_t received_bytes(const BlobName& name) const;
  // Nothing if it is missing or damaged. Refuses one that is over `most_bytes`.
  std::optional<std::string> read(const BlobName& name, int64_t most_bytes) const;

  // Moves a file that has this hash into the store, in place of any such blob.
  void put(const BlobName& name, const std::filesystem::path& file) const;
  // Makes `target` a hard link to the blob or, where that has all the links that it can take, to a new copy.
  // `before_copy` is called first in that case.
  void link(const BlobName& name, const std::filesystem::path& target, const std::function<void()>& before_copy) const;

  // Removes the blob, finished or not, unless an upload holds it. `owners` are all who may share its file.
  void release(const BlobName& name, std::span<const std::string> owners) const;
  // Removes the loose and the unfinished blobs that are older.
  void remove_unused(Time before, const std::stop_token& stop) const;

 private:
  std::filesystem::path partial_path(const BlobName& name) const { return path(name) += ".part"; }

  const std::filesystem::path folder_;
  const Time started_ = std::chrono::system_clock::now();
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<Partial>> partials_;
};

// Nothing if there is no such file.
std::optional<BlobStore::Time> modification_time(const std::filesystem::path& path);
// Sets that time to now. Returns false if there is no such file.
bool touch(const std::filesystem::path& path);

}  // namespace traind
