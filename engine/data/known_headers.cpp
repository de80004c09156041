#include "engine/data/known_headers.h"

#include <fcntl.h>

#include <algorithm>

#include "base/cache_counts.h"
#include "base/error.h"
#include "engine/data/cache_entry.h"

namespace traind {
namespace {

using Photo = KnownHeaders::Photo;

// The entry is the photos as they lie in memory, and a last one whose probe is the hash of the others. Raise this when
// Image::Header or what a decoder puts there changes.
constexpr int kFormatVersion = 1;
static_assert(std::is_trivially_copyable_v<Photo>);

std::pair<uint64_t, int64_t> order_of(const Photo& photo) { return {photo.stamp.version, photo.stamp.bytes}; }

std::string_view bytes_of(const std::vector<Photo>& photos) {
  return {reinterpret_cast<const char*>(photos.data()), photos.size() * sizeof(Photo)};
}

// Empty if the entry is damaged.
std::vector<Photo> read_entry(const File& file) {
  std::vector<Photo> photos(file.size() / sizeof(Photo));
  if (photos.empty()) return {};
  try {
    file.read_at(0, std::as_writable_bytes(std::span(photos)));
  } catch (const Error&) {
    return {};
  }
  const uint64_t hash = photos.back().probe;
  photos.pop_back();
  if (hash != hash_of(bytes_of(photos))) return {};
  return photos;
}

}  // namespace

KnownHeaders::KnownHeaders(const ScanRequest& request, int64_t photos)
    : hold_(request.cache, CacheKind::kIndexes),
      name_(cache_entry_name(
          fmt::format("headers {} {} {} {}", TRAIND_VERSION, kFormatVersion, sizeof(Photo), request.path.native()),
          "index")),
      own_folder_(request.own_indexes) {
  if (const std::optional<File> file = hold_.find(name_)) known_ = read_entry(*file);
  if (known_.empty() && !own_folder_.empty()) {
    const File own(::open((own_folder_ / name_).c_str(), O_RDONLY | O_CLOEXEC), name_);
    if (own.descriptor() >= 0) known_ = read_entry(own);
  }
  count_cache_read(CacheKind::kIndexes, !known_.empty());
  added_.reserve(photos + 1);
}

std::optional<Photo> KnownHeaders::find(Stamp stamp) const {
  const auto found = std::ranges::lower_bound(known_, order_of({stamp}), {}, order_of);
  return found != known_.end() && found->stamp == stamp ? std::optional(*found) : std::nullopt;
}

void KnownHeaders::add(const Photo& photo) {
  const bool is_new = !find(photo.stamp);
  const std::scoped_lock lock(mutex_);
  added_.push_back(photo);
  has_news_ = has_news_ || is_new;
}

void KnownHeaders::save(bool is_complete) {
  const std::scoped_lock lock(mutex_);
  if (!has_news_) return;
  if (!is_complete) added_.insert(added_.end(), known_.begin(), known_.end());
  std::ranges::sort(added_, {}, order_of);
  const auto repeated = std::ranges::unique(added_, {}, order_of);
  added_.erase(repeated.begin(), repeated.end());
  added_.reserve(added_.size() + 1);
  const uint64_t hash = hash_of(bytes_of(added_));
  added_.push_back({.probe = hash});
  if (hold_.store(name_, bytes_of(added_)) || own_folder_.empty()) return;
  // What another rank reads half written fails its hash. If the disk refuses, the next worker scans again.
  std::error_code ignored;
  std::filesystem::create_directories(own_folder_, ignored);
  try {
    File::open(own_folder_ / name_, O_WRONLY | O_CREAT | O_TRUNC, 0600).write(std::as_bytes(std::span(added_)));
  } catch (const Error&) {
    std::filesystem::remove(own_folder_ / name_, ignored);
  }
}

}  // namespace traind
