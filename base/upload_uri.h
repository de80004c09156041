#pragma once

#include <algorithm>
#include <cctype>
#include <string_view>

namespace traind {

inline constexpr std::string_view kUploadScheme = "upload://";

// The NAME of "upload://NAME" or "upload://NAME/PATH", which is safe in a path. Empty for anything else.
inline std::string_view upload_name(std::string_view uri) {
  if (!uri.starts_with(kUploadScheme)) return {};
  uri.remove_prefix(kUploadScheme.size());
  const std::string_view name = uri.substr(0, uri.find('/'));
  return std::ranges::all_of(name, [](unsigned char letter) { return std::isalnum(letter) != 0; }) ? name : "";
}

}  // namespace traind
