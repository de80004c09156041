#include "base/path_pattern.h"

#include <algorithm>

namespace traind {

bool has_pattern_letters(std::string_view path) { return path.find_first_of("*?[{") != std::string_view::npos; }

std::string literal_part(std::string path, const std::function<bool(const std::string&)>& exists) {
  while (has_pattern_letters(path) && !exists(path)) {
    const size_t slash = path.rfind('/');
    path.resize(slash == std::string::npos ? 0 : std::max<size_t>(slash, 1));
  }
  return path;
}

}  // namespace traind
