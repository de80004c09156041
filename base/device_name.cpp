#include "base/device_name.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace traind {

DeviceName DeviceName::parse(std::string_view text) {
  const size_t colon = text.find(':');
  const std::string_view platform = text.substr(0, colon);
  const std::optional<int64_t> index = colon == std::string_view::npos ? 0 : parse_count(text.substr(colon + 1));
  const auto is_letter = [](char letter) { return letter >= 'a' && letter <= 'z'; };
  if (platform.empty() || !std::ranges::all_of(platform, is_letter) || !index || !std::in_range<int>(*index)) {
    refuse("\"{}\" is not a device's name, as cpu, cuda:0 and hip:1 are", text);
  }
  return {std::string(platform), static_cast<int>(*index)};
}

}  // namespace traind
