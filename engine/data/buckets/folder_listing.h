#pragma once

#include <functional>

#include "engine/data/buckets/replies.h"
#include "engine/data/source.h"

namespace traind {

// What one folder of a bucket holds, in little memory. As in a file system, "a//b" is "a/b", so a folder may have
// several prefixes.
class FolderListing {
 public:
  // Gives the pages of what lies directly under a prefix.
  using Lister = std::function<void(const std::string& prefix, const std::function<void(const ListingPage&)>& take)>;

  // `path` names it in messages. Refuses two different objects that would have one name.
  FolderListing(const std::string& path, std::vector<std::string> prefixes, const Lister& list);

  // Whether any key starts with its prefixes, be it only a folder marker.
  bool exists() const { return exists_; }
  std::optional<ObjectInfo> find(std::string_view name) const;
  // Those of the folder of this name. Empty if there is none.
  std::vector<std::string> prefixes_of(std::string_view name) const;
  // As Source::visit.
  void visit(const std::function<void(Source::Entry)>& take) const;

  int64_t bytes() const;

 private:
  struct Entry {
    int64_t bytes;
    // Where its name, its pin and its checksums follow each other in `texts_`.
    uint32_t start;
    uint16_t name_size;
    uint16_t prefix;
    uint8_t pin_size;
    uint8_t md5_size;
    uint8_t crc32c_size;
    bool is_folder;
    bool is_gzip_encoded;
  };

  void add_page(const std::string& path, size_t prefix, const ListingPage& page);
  void add(const std::string& path, size_t prefix, std::string_view name, const ObjectInfo& object, bool is_folder);
  void settle(const std::string& path);
  std::string_view name_of(const Entry& entry) const { return {&texts_[entry.start], entry.name_size}; }
  std::span<const Entry> entries_named(std::string_view name) const;
  ObjectInfo object_of(const Entry& entry) const;

  std::vector<std::string> prefixes_;
  // By name, with folders first.
  std::vector<Entry> entries_;
  std::string texts_;
  bool exists_ = false;
};

}  // namespace traind
