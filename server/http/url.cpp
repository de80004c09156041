#include "server/http/url.h"

#include <uriparser/Uri.h>

#include <memory>
#include <new>

#include "base/error.h"
#include "base/utf8.h"

namespace traind {
namespace {

// uriparser gives C strings, which a zero byte would cut short.
void refuse_zero_bytes(std::string_view escaped) {
  if (escaped.find("%00") != std::string_view::npos) refuse("the URL holds a zero byte, %00");
}

std::string utf8_text(const char* bytes) {
  std::string text = bytes == nullptr ? "" : bytes;
  if (valid_utf8(text) != text) refuse("the URL holds text that is not UTF-8");
  return text;
}

}  // namespace

std::string_view path_of(std::string_view target) { return target.substr(0, target.find('?')); }

Query query_of(std::string_view target) {
  if (path_of(target) == target) return {};
  const std::string_view text = target.substr(path_of(target).size() + 1);
  refuse_zero_bytes(text);
  UriQueryListA* first = nullptr;
  if (uriDissectQueryMallocA(&first, nullptr, text.begin(), text.end()) != URI_SUCCESS) throw std::bad_alloc();
  const std::unique_ptr<UriQueryListA, decltype(&uriFreeQueryListA)> owner(first, uriFreeQueryListA);
  Query query;
  for (const UriQueryListA* pair = first; pair != nullptr; pair = pair->next) {
    query.emplace(utf8_text(pair->key), utf8_text(pair->value));
  }
  return query;
}

std::string percent_decoded(std::string_view text) {
  refuse_zero_bytes(text);
  std::string copy(text);
  uriUnescapeInPlaceA(copy.data());
  return utf8_text(copy.c_str());
}

}  // namespace traind
