#include "base/mask_names.h"

#include <strings.h>

#include <algorithm>
#include <array>
#include <filesystem>

namespace traind {
namespace {

namespace fs = std::filesystem;

// The Python client has the same list.
constexpr std::array kImageEndings{".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff"};

bool has_ending(const fs::path& path, const char* ending) {
  return ::strcasecmp(path.extension().c_str(), ending) == 0;
}

}  // namespace

std::string mask_name_of(std::string_view input) {
  fs::path path(input);
  const auto ends_in = [&](const char* ending) { return has_ending(path, ending); };
  return std::ranges::any_of(kImageEndings, ends_in) ? path.replace_extension(".png") : path;
}

std::string overlay_name_of(std::string_view input) {
  fs::path path(input);
  if (has_ending(path, ".gz")) path.replace_extension();
  return path.replace_extension().string().append(kOverlayEnding);
}

}  // namespace traind
