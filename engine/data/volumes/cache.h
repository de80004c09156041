#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "base/cache_hold.h"
#include "base/file.h"

namespace traind {

// What `make` gives, which must follow from `key` alone. Where the cache has room for it, it is made only once.
std::string remembered(CacheHold& hold, std::string_view key, std::string_view extension,
                       const std::function<std::string()>& make);

// A hash of all of the file. A large one is read again only when its stamp has moved, if the cache has room.
uint64_t content_hash(const File& file, CacheHold& hold);

}  // namespace traind
