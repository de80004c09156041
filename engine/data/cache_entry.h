#pragma once

#include <string>
#include <string_view>

namespace traind {

// The name of the cache's entry with this extension whose content follows from `key` alone.
std::string cache_entry_name(std::string_view key, std::string_view extension);

}  // namespace traind
