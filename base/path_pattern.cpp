#include "base/path_pattern.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace traind {
namespace {

constexpr int64_t kMaxExpandedBytes = 64 << 20;

// What stands between two braces: "008..011" or "train,val". As in a shell, a leading zero gives all numbers one width.
std::vector<std::string> choices_in(std::string_view braced) {
  std::vector<std::string> choices;
  if (const size_t dots = braced.find(".."); dots != std::string_view::npos) {
    const std::string_view from = braced.substr(0, dots);
    const std::string_view to = braced.substr(dots + 2);
    const std::optional<int64_t> first = parse_count(from);
    const std::optional<int64_t> last = parse_count(to);
    if (!first || !last || *first > *last) refuse("{{{}}} is no rising range, such as {{000..127}}", braced);
    if (*last - *first >= kMaxShards || braced.size() > 40) {
      refuse("{{{}}} is too long a range; the limit is {} shards", braced, kMaxShards);
    }
    const size_t width = from.size() > 1 && from.starts_with('0') ? std::max(from.size(), to.size()) : 1;
    for (int64_t step = 0; step <= *last - *first; ++step)
      choices.push_back(fmt::format("{:0{}}", *first + step, width));
    return choices;
  }
  if (braced.find(',') == std::string_view::npos) {
    refuse("{{{}}} is neither a range, such as {{000..127}}, nor a list, such as {{a,b}}", braced);
  }
  for (size_t start = 0, end = 0; end != std::string_view::npos; start = end + 1) {
    end = braced.find(',', start);
    choices.emplace_back(braced.substr(start, end - start));
  }
  return choices;
}

}  // namespace

bool has_pattern_letters(std::string_view path) { return path.find_first_of("*?[{") != std::string_view::npos; }

std::string literal_part(std::string path, const std::function<bool(const std::string&)>& exists) {
  while (has_pattern_letters(path) && !exists(path)) {
    const size_t slash = path.rfind('/');
    path.resize(slash == std::string::npos ? 0 : std::max<size_t>(slash, 1));
  }
  return path;
}

std::vector<std::string> expand_braces(std::string_view text) {
  std::vector<std::string> expanded(1);
  for (std::string_view rest = text; !rest.empty();) {
    const size_t open = std::min(rest.find('{'), rest.size());
    const size_t close = open == rest.size() ? open : rest.find_first_of("{}", open + 1);
    if (open < rest.size() && (close == std::string_view::npos || rest[close] != '}')) {
      refuse("{} has a brace that is not closed, or one within another", text);
    }
    const std::vector<std::string> choices =
        open == rest.size() ? std::vector<std::string>(1) : choices_in(rest.substr(open + 1, close - open - 1));
    const int64_t count = std::ssize(expanded) * std::ssize(choices);
    if (count > kMaxShards || count * std::ssize(text) > kMaxExpandedBytes) {
      refuse("{} stands for too many names; the limit is {}, or {} of them", text, kMaxShards,
             format_bytes(kMaxExpandedBytes));
    }
    std::vector<std::string> longer;
    for (const std::string& start : expanded) {
      for (const std::string& choice : choices)
        longer.push_back(fmt::format("{}{}{}", start, rest.substr(0, open), choice));
    }
    expanded = std::move(longer);
    rest.remove_prefix(std::min(close + 1, rest.size()));
  }
  return expanded;
}

}  // namespace traind
