#include "base/channel_files.h"

#include <strings.h>

#include <span>

namespace traind {
namespace {

// The Python client has the same list.
constexpr std::array<std::string_view, 4> kImageEndings{".png", ".tif", ".tiff", ".bmp"};

std::optional<ChannelFile> as_channel_file(std::string_view path, std::span<const std::string_view> endings) {
  constexpr size_t kSuffix = std::string_view("_0000").size();
  for (const std::string_view ending : endings) {
    if (path.size() < kSuffix + ending.size()) continue;
    const size_t end = path.size() - ending.size();
    const std::string suffix(path.substr(end - kSuffix, kSuffix));
    if (::strncasecmp(&path[end], ending.data(), ending.size()) != 0 || suffix[0] != '_' ||
        suffix.find_first_not_of("0123456789", 1) != std::string::npos) {
      continue;
    }
    return ChannelFile{std::string(path.substr(0, end - kSuffix)).append(path.substr(end)),
                       std::stoi(suffix.substr(1))};
  }
  return std::nullopt;
}

}  // namespace

std::optional<ChannelFile> as_channel_file(std::string_view path) {
  const std::optional<ChannelFile> scan = as_channel_file(path, kScanEndings);
  return scan ? scan : as_channel_file(path, kImageEndings);
}

}  // namespace traind
