#include "engine/data/object_cache.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>

#include "base/cache_counts.h"
#include "engine/data/buckets/checksum.h"
#include "engine/data/cache_entry.h"
#include "engine/data/fingerprints.h"
#include "engine/data/object_copy.h"

namespace traind {
namespace {

// Raise it when a copy would be laid out otherwise.
constexpr int kFormatVersion = 1;

// The part of a read that is still to be filled.
struct Wanted {
  int64_t stop() const { return start + std::ssize(into); }

  // Takes what the part has of the first bytes. True if that was all that lies in the part.
  bool take_front(const ObjectCopy::Part& part) {
    const int64_t from = start - part.offset();
    const int64_t to = std::min(stop() - part.offset(), part.size);
    const int64_t count = from >= part.tail_start ? to - from : std::clamp(part.head_end, from, to) - from;
    std::copy_n(part.bytes.begin() + from, count, into.begin());
    start += count;
    into = into.subspan(count);
    return count == to - from;
  }

  // Likewise for the last bytes.
  bool take_back(const ObjectCopy::Part& part) {
    const int64_t from = std::max<int64_t>(start - part.offset(), 0);
    const int64_t to = stop() - part.offset();
    const int64_t count = to <= part.head_end ? to - from : to - std::clamp(part.tail_start, from, to);
    std::copy_n(part.bytes.begin() + (to - count), count, into.end() - count);
    into = into.first(into.size() - count);
    return count == to - from;
  }

  int64_t start;
  std::span<std::byte> into;
};

}  // namespace

// It opens its copy for each read, so that any number of objects take no descriptors.
class ObjectCache::Object final : public FileContents {
 public:
  Object(std::shared_ptr<ObjectCache> cache, std::string_view key, std::shared_ptr<const FileContents> remote)
      : cache_(std::move(cache)),
        remote_(std::move(remote)),
        name_(cache_entry_name(key, "object")),
        key_(hash_of(key)) {
    // A job opens its objects before it reads them, and what it adds meanwhile must not evict their copies.
    cache_->hold_.keep(name_);
  }

  int64_t size() const override { return remote_->size(); }
  uint64_t version() const override { return remote_->version(); }

  void read_at(int64_t offset, std::span<std::byte> into) const override {
    if (into.empty()) return;
    Wanted wanted{offset, into};
    const std::optional<ObjectCopy> copy = open_copy();
    if (!copy) {
      count_cache_read(CacheKind::kObjects, false);
      return fetch(offset, into);
    }
    copy->prefetch(offset, std::ssize(into));
    ObjectCopy::Part part;
    for (bool has_all = true; has_all && !wanted.into.empty(); has_all = wanted.take_front(part)) {
      copy->read(wanted.start / ObjectCopy::kPartBytes, part);
    }
    for (bool has_all = true; has_all && !wanted.into.empty(); has_all = wanted.take_back(part)) {
      copy->read((wanted.stop() - 1) / ObjectCopy::kPartBytes, part);
    }
    count_cache_read(CacheKind::kObjects, wanted.into.empty());
    if (wanted.into.empty()) return;

    const bool is_adrift =
        wanted.start > part.offset() + part.head_end && wanted.stop() < part.offset() + part.tail_start;
    if (!is_adrift || cache_->has_failed_write_) return fetch_and_keep(*copy, wanted.start, wanted.into);
    // These bytes could not be kept alone.
    fetch_and_keep(*copy, part.offset() + part.head_end,
                   std::span(part.bytes).subspan(part.head_end, part.tail_start - part.head_end));
    std::copy_n(part.bytes.begin() + (wanted.start - part.offset()), wanted.into.size(), wanted.into.begin());
  }

 private:
  std::optional<ObjectCopy> open_copy() const {
    CacheHold& hold = cache_->hold_;
    if (hold.allocate(name_, ObjectCopy::file_bytes(size())) != CacheHold::Admission::kAdmitted) return std::nullopt;
    const std::filesystem::path path = hold.path_of(name_);
    File file(::open(path.c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW), path);
    if (file.descriptor() < 0) return std::nullopt;
    return ObjectCopy(std::move(file), size(), key_);
  }

  void fetch(int64_t offset, std::span<std::byte> into) const {
    try {
      remote_->read_at(offset, into);
    } catch (const ChecksumMismatch&) {
      cache_->hold_.remove(name_);
      throw;
    }
    count_fetched_bytes(std::ssize(into));
  }

  void fetch_and_keep(const ObjectCopy& copy, int64_t offset, std::span<std::byte> into) const {
    fetch(offset, into);
    if (!copy.write(offset, into)) cache_->has_failed_write_ = true;
  }

  const std::shared_ptr<ObjectCache> cache_;
  const std::shared_ptr<const FileContents> remote_;
  const std::string name_;
  const uint64_t key_;
};

std::shared_ptr<const FileContents> ObjectCache::over(std::string_view identity,
                                                      std::shared_ptr<const FileContents> remote) {
  const std::string key = fmt::format("{} {} {} {}", kFormatVersion, remote->size(), remote->version(), identity);
  return std::make_shared<Object>(shared_from_this(), key, std::move(remote));
}

}  // namespace traind
