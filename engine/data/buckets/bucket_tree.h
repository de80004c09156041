#pragma once

#include <atomic>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>

#include "engine/data/buckets/folder_listing.h"
#include "engine/data/buckets/object_store.h"

namespace traind {

// Buckets as folders and files. It remembers every answer, so an object keeps the version in which it was first seen,
// and is found again without a request. Thread-safe.
class BucketTree {
 public:
  explicit BucketTree(std::vector<BucketUri> roots);
  ~BucketTree();

  bool is_inside(const BucketUri& uri) const;
  // Throws kPermissionDenied for a path outside the roots. All else here takes only what is inside.
  BucketUri locate(const std::string& path) const;

  std::optional<ObjectInfo> find_object(const BucketUri& uri);
  bool has_folder(const BucketUri& uri);
  // It lives as long as this does.
  const FolderListing& listing(const BucketUri& folder);
  // Tells of a walk. Once that has been through several folders of one parent, the others are listed in parallel.
  void note_visit(const BucketUri& folder);

  ObjectStore& store_of(const BucketUri& uri);
  // What it remembers. 0 if it has been asked nothing.
  int64_t bytes() const { return bytes_; }

 private:
  struct Folder;

  Folder& folder_at(const BucketUri& uri);
  // Null unless the folder that holds `uri` has been listed.
  const FolderListing* listing_above(const BucketUri& uri);

  const std::vector<BucketUri> roots_;
  std::shared_mutex mutex_;
  std::unordered_map<std::string, std::unique_ptr<Folder>> folders_;
  std::mutex stores_mutex_;
  // By scheme.
  std::map<std::string, std::shared_ptr<ObjectStore>> stores_;
  std::atomic<int64_t> bytes_ = 0;
};

}  // namespace traind
