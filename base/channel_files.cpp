#include "base/channel_files.h"

#include <strings.h>

namespace traind {

std::optional<ChannelFile> as_channel_file(std::string_view path) {
  constexpr size_t kSuffix = std::string_view("_0000").size();
  for (const std::string_view ending : kScanEndings) {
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

}  // namespace traind
