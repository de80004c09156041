#include "engine/data/buckets/folder_listing.h"

#include <algorithm>
#include <tuple>

#include "base/error.h"
#include "base/text.h"

namespace traind {
namespace {

constexpr size_t kMostPrefixes = 64;
constexpr int64_t kMostTextBytes = int64_t{2} << 30;

}  // namespace

FolderListing::FolderListing(const std::string& path, std::vector<std::string> prefixes, const Lister& list)
    : prefixes_(std::move(prefixes)) {
  for (size_t prefix = 0; prefix < prefixes_.size(); ++prefix) {
    if (prefixes_.size() > kMostPrefixes) refuse("the keys in {} have too many slashes in a row; rename them", path);
    list(std::string(prefixes_[prefix]), [&](const ListingPage& page) { add_page(path, prefix, page); });
  }
  settle(path);
}

void FolderListing::add_page(const std::string& path, size_t prefix, const ListingPage& page) {
  const std::string own = prefixes_[prefix];
  const auto add_key = [&](std::string_view key, const ObjectInfo& object) {
    // Whatever a store sends, no name may lead out of the folder.
    if (!key.starts_with(own)) return;
    exists_ = true;
    const std::string_view rest = key.substr(own.size());
    const std::string_view name = rest.substr(0, rest.find('/'));
    if (rest.starts_with('/') && std::ranges::count(prefixes_, own + '/') == 0) prefixes_.push_back(own + '/');
    if (name.empty() || name == "." || name == "..") return;
    add(path, prefix, name, object, name != rest);
  };
  for (const ObjectInfo& object : page.objects) add_key(object.key, object);
  for (const std::string& inner : page.prefixes) add_key(inner.ends_with('/') ? inner : inner + '/', {});
}

void FolderListing::add(const std::string& path, size_t prefix, std::string_view name, const ObjectInfo& object,
                        bool is_folder) {
  if (std::ssize(texts_) > kMostTextBytes) {
    refuse("the listing of {} takes over {}, which is the limit; pack it into shards", path,
           format_bytes(kMostTextBytes));
  }
  entries_.push_back({.bytes = object.bytes,
                      .start = static_cast<uint32_t>(texts_.size()),
                      .name_size = static_cast<uint16_t>(name.size()),
                      .prefix = static_cast<uint16_t>(prefix),
                      .pin_size = static_cast<uint8_t>(object.pin.size()),
                      .md5_size = static_cast<uint8_t>(object.md5.size()),
                      .crc32c_size = static_cast<uint8_t>(object.crc32c.size()),
                      .is_folder = is_folder,
                      .is_gzip_encoded = object.is_gzip_encoded});
  texts_.append(name).append(object.pin).append(object.md5).append(object.crc32c);
}

void FolderListing::settle(const std::string& path) {
  std::ranges::sort(entries_, {},
                    [&](const Entry& entry) { return std::tuple(name_of(entry), !entry.is_folder, entry.prefix); });
  size_t kept = 0;
  for (const Entry& entry : entries_) {
    const Entry* last = kept > 0 && name_of(entries_[kept - 1]) == name_of(entry) ? &entries_[kept - 1] : nullptr;
    if (last != nullptr && last->is_folder == entry.is_folder && last->prefix == entry.prefix) continue;
    // Some tools mark a folder with an empty object of its name, or with Hadoop's ending.
    const bool marks_folder = (last != nullptr && last->is_folder) || name_of(entry).ends_with("_$folder$");
    if (!entry.is_folder && entry.bytes == 0 && marks_folder) continue;
    if (last != nullptr && !last->is_folder) {
      const ObjectInfo one = object_of(*last);
      const ObjectInfo other = object_of(entry);
      if (one.bytes == other.bytes && one.md5 == other.md5 && (one.bytes == 0 || !one.md5.empty())) continue;
      refuse("{} has the keys {:?} and {:?}, which are one path; remove one", path, one.key, other.key);
    }
    entries_[kept++] = entry;
  }
  entries_.resize(kept);
  entries_.shrink_to_fit();
  texts_.shrink_to_fit();
}

std::span<const FolderListing::Entry> FolderListing::entries_named(std::string_view name) const {
  return std::ranges::equal_range(entries_, name, {}, [&](const Entry& entry) { return name_of(entry); });
}

ObjectInfo FolderListing::object_of(const Entry& entry) const {
  size_t next = entry.start;
  const auto take = [&](size_t size) { return texts_.substr(std::exchange(next, next + size), size); };
  return {prefixes_[entry.prefix] + take(entry.name_size),
          entry.bytes,
          take(entry.pin_size),
          take(entry.md5_size),
          take(entry.crc32c_size),
          entry.is_gzip_encoded};
}

std::optional<ObjectInfo> FolderListing::find(std::string_view name) const {
  const std::span found = entries_named(name);
  return found.empty() || found.back().is_folder ? std::nullopt : std::optional(object_of(found.back()));
}

std::vector<std::string> FolderListing::prefixes_of(std::string_view name) const {
  std::vector<std::string> prefixes;
  for (const Entry& entry : entries_named(name)) {
    if (entry.is_folder) prefixes.push_back(fmt::format("{}{}/", prefixes_[entry.prefix], name));
  }
  return prefixes;
}

void FolderListing::visit(const std::function<void(Source::Entry)>& take) const {
  std::string_view last;
  for (const Entry& entry : entries_) {
    const std::string_view name = name_of(entry);
    const bool is_repeated = std::exchange(last, name) == name && entry.is_folder;
    if (is_repeated || name.starts_with('.')) continue;
    take({std::string(name), entry.is_folder ? Source::Kind::kFolder : Source::Kind::kFile, entry.bytes});
  }
}

// As they grew, the old copies were held too.
int64_t FolderListing::bytes() const {
  return 2 * static_cast<int64_t>(texts_.size() + entries_.size() * sizeof(Entry));
}

}  // namespace traind
