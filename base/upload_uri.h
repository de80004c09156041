#pragma once

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <string_view>

namespace traind {

inline constexpr std::string_view kUploadScheme = "upload://";
// The one file of an upload that UploadModel has made.
inline constexpr const char* kUploadedModelFile = "model.onnx";
// The top folder of an upload that holds files under their whole paths, because one of them names others by those.
inline constexpr std::string_view kUploadedRoot = "_root";

// The NAME of "upload://NAME" or "upload://NAME/PATH", which is safe in a path. Empty for anything else.
inline std::string_view upload_name(std::string_view uri) {
  if (!uri.starts_with(kUploadScheme)) return {};
  uri.remove_prefix(kUploadScheme.size());
  const std::string_view name = uri.substr(0, uri.find('/'));
  return std::ranges::all_of(name, [](unsigned char letter) { return std::isalnum(letter) != 0; }) ? name : "";
}

// `folder / written`, for a path that is written in a file of data. In an upload that has a kUploadedRoot, an absolute
// one starts there.
inline std::filesystem::path path_from(const std::filesystem::path& folder, std::string_view written) {
  if (!written.starts_with('/') || !folder.native().starts_with("upload:")) return folder / written;
  std::filesystem::path root;
  for (int level = 0; const std::filesystem::path& name : folder) {
    root /= name;
    if (++level == 3 && name == kUploadedRoot) return root += written;
  }
  return written;
}

}  // namespace traind
