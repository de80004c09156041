#pragma once

#include <atomic>
#include <memory>
#include <string_view>

#include "base/cache_hold.h"
#include "base/file.h"

namespace traind {

// Keeps copies of a bucket's objects on disk, as they are read. An object gets a copy only if all of it fits beside
// what is held, and this then holds it: an epoch reads in a cycle, so evicting for the next object would never give a
// hit. Thread-safe, and to be owned by a shared_ptr.
class ObjectCache : public std::enable_shared_from_this<ObjectCache> {
 public:
  explicit ObjectCache(DataCache cache) : hold_(std::move(cache), CacheKind::kObjects) {}

  // Gives the bytes of `remote`, and its errors, whatever happens to the disk. `identity` must name the store, the
  // object and its version. The caller has checked that the job may read it.
  //
  // A read asks `remote` for at most one range, which lies within the read. Only a small read from the middle of a
  // part of a copy fetches the rest of that part, once.
  std::shared_ptr<const FileContents> over(std::string_view identity, std::shared_ptr<const FileContents> remote);

 private:
  class Object;

  CacheHold hold_;
  // Once a write has failed, nothing is fetched only for the sake of a copy.
  std::atomic<bool> has_failed_write_ = false;
};

}  // namespace traind
