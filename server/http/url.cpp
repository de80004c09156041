#include "server/http/url.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "base/utf8.h"

namespace traind {

std::string_view path_of(std::string_view target) { return target.substr(0, target.find('?')); }

Query query_of(std::string_view target) {
  Query query;
  for (std::string_view rest = target.substr(path_of(target).size()); !rest.empty();) {
    std::string pair(rest.substr(1, rest.find('&', 1) - 1));
    rest.remove_prefix(pair.size() + 1);
    if (pair.empty()) continue;
    std::ranges::replace(pair, '+', ' ');
    const size_t equals = pair.find('=');
    const std::string name = percent_decoded(pair.substr(0, equals));
    const std::string value = equals == std::string::npos ? "" : percent_decoded(pair.substr(equals + 1));
    if (!query.emplace(name, value).second) refuse("the parameter {:?} is given twice", name);
  }
  return query;
}

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    unsigned char byte = text[i];
    if (byte == '%') {
      const std::string_view digits = text.substr(i + 1, 2);
      if (digits.size() != 2 || std::from_chars(digits.begin(), digits.end(), byte, 16).ptr != digits.end()) {
        refuse("the URL has a % that two hexadecimal digits do not follow; write a percent sign as %25");
      }
      i += 2;
    }
    decoded += static_cast<char>(byte);
  }
  if (valid_utf8(decoded) != decoded) refuse("the URL holds text that is not UTF-8");
  return decoded;
}

}  // namespace traind
