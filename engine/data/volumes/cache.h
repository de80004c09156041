#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "base/file.h"

namespace traind {

// The name of the entry of this kind whose content follows from `key` alone.
std::filesystem::path cache_entry(const std::filesystem::path& cache, std::string_view kind, std::string_view key);

// Has `write` fill the entry, unless it exists. One that exists is whole, also after a kill or a loss of power. Of
// several threads or processes that want the same entry, one writes it and the rest wait.
void fill_once(const std::filesystem::path& entry, const std::function<void(File&)>& write);

// What `make` gives, which is kept in the entry so that it is called only once.
std::string remembered(const std::filesystem::path& entry, const std::function<std::string()>& make);

// A hash of all of the file. A large one is read again only when its stamp has moved, unless `cache` is empty.
uint64_t content_hash(const File& file, const std::filesystem::path& cache);

}  // namespace traind
