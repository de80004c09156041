#pragma once

#include <filesystem>
#include <string>
#include <string_view>

// What the names of files say about them.
namespace traind::trainctl {

// Whether the name ends in one of the `endings`, which are in lower case with spaces between them.
bool has_ending(std::string_view name, std::string_view endings);
// Whether the path's last name is one of the `names`, which are given likewise.
bool is_called(const std::filesystem::path& path, std::string_view names);

bool is_photo(std::string_view name);
bool is_archive(std::string_view name);
// No format reads these, and they may hold secrets.
bool is_hidden(std::string_view name);

// In UTF-8. Refuses text that is not in the encoding.
std::string decoded(std::string text, const char* encoding);

}  // namespace traind::trainctl
