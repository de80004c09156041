#pragma once

#include <map>
#include <string>
#include <string_view>

namespace traind {

using Query = std::multimap<std::string, std::string>;

// The part of a request's target before any "?", with its escapes still in it.
std::string_view path_of(std::string_view target);

// Decodes names and values as percent_decoded() does, and "+" as a space. The values of one name keep their order.
Query query_of(std::string_view target);

// Undoes %XX, and keeps any other % as it is. Refuses a zero byte, and a result that is not UTF-8.
std::string percent_decoded(std::string_view text);

}  // namespace traind
