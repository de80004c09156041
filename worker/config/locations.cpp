#include "worker/config/locations.h"

#include "engine/data/buckets/bucket_source.h"

namespace traind {

DataRoots open_roots(const std::vector<std::filesystem::path>& roots, const internal::Folders& folders) {
  DataRoots opened(roots, folders.uploads(), open_buckets(roots, {folders.cache(), folders.cache_limit_bytes()}));
  for (const std::string& path : folders.hidden()) opened.hide(path);
  return opened;
}

}  // namespace traind
