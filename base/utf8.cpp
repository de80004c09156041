#include "base/utf8.h"

#include <fmt/core.h>

#include <boost/locale/encoding_utf.hpp>
#include <utility>

namespace traind {

std::string valid_utf8(const std::string& bytes) { return boost::locale::conv::utf_to_utf<char>(bytes); }

std::string escaped_utf8(std::string_view bytes) {
  namespace utf = boost::locale::utf;
  std::string text;
  for (const char* start = bytes.begin(); start != bytes.end();) {
    const char* next = start;
    if (utf::is_valid_codepoint(utf::utf_traits<char>::decode(next, bytes.end()))) {
      text.append(std::exchange(start, next), next);
    } else {
      text += fmt::format("\\x{:02x}", static_cast<unsigned char>(*start++));
    }
  }
  return text;
}

}  // namespace traind
