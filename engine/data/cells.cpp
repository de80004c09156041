#include "engine/data/cells.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <memory>

#include "engine/data/photo_set.h"

namespace traind {
namespace {

constexpr size_t kNone = std::string_view::npos;
constexpr std::string_view kDigits = "0123456789";
// No flag, split or missing value has a longer word.
constexpr size_t kLongestKeyword = 12;

bool is_ascii(std::string_view text) {
  return std::ranges::all_of(text, [](unsigned char letter) { return letter < 0x80; });
}
bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }
bool is_upper(char letter) { return letter >= 'A' && letter <= 'Z'; }
bool is_lower(char letter) { return letter >= 'a' && letter <= 'z'; }
bool is_space(char letter) { return letter == ' ' || (letter >= '\t' && letter <= '\r'); }

// Folding would not do here, as it turns 10² into 102.
std::string with_ascii_numerals(std::string_view cell) {
  constexpr auto kReplacements = std::to_array<std::pair<std::string_view, char>>({{"\u2212", '-'},
                                                                                   {"\uFF0D", '-'},
                                                                                   {"\uFF0E", '.'},
                                                                                   {"\u00A0", ' '},
                                                                                   {"\u202F", ' '},
                                                                                   {"\u2009", ' '},
                                                                                   {"\u2019", '\''},
                                                                                   {"\uFF10", '0'},
                                                                                   {"\uFF11", '1'},
                                                                                   {"\uFF12", '2'},
                                                                                   {"\uFF13", '3'},
                                                                                   {"\uFF14", '4'},
                                                                                   {"\uFF15", '5'},
                                                                                   {"\uFF16", '6'},
                                                                                   {"\uFF17", '7'},
                                                                                   {"\uFF18", '8'},
                                                                                   {"\uFF19", '9'}});
  std::string text;
  while (!cell.empty()) {
    const auto* found =
        std::ranges::find_if(kReplacements, [&](const auto& one) { return cell.starts_with(one.first); });
    text += found == kReplacements.end() ? cell.front() : found->second;
    cell.remove_prefix(found == kReplacements.end() ? 1 : found->first.size());
  }
  return text;
}

std::optional<double> parse_plain(std::string_view text) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  double value = 0;
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc{} && rest == text.end() && std::isfinite(value) ? std::optional(value) : std::nullopt;
}

// Such as "12 kg", "3.5mm", "$4" or "40%", but not "3a" or "20-29".
bool is_quantity(std::string_view cell) {
  const size_t start = cell.find_first_of(kDigits);
  if (start == kNone || std::ranges::any_of(cell.substr(0, start), [](char c) { return is_lower(c) || is_upper(c); })) {
    return false;
  }
  const std::string_view sign = stripped(cell.substr(0, start));
  if (is_among(sign, "$ € £ ¥ (")) return true;
  const std::string_view rest = cell.substr(std::min(cell.find_first_not_of(kDigits, start), cell.size()));
  if (!is_ascii(sign) || rest.empty()) return false;
  if (rest.size() > 1 && (rest[0] == '.' || rest[0] == ',')) return is_digit(rest[1]);
  return rest == "%" || rest == "-" || (rest[0] == ' ' && rest.size() <= 4);
}

}  // namespace

std::string_view stripped(std::string_view text) {
  constexpr auto kWideSpaces = std::to_array<std::string_view>({"\u00A0", "\u202F", "\u200B", "\u3000", "\uFEFF"});
  for (size_t before = kNone; text.size() != before;) {
    before = text.size();
    while (!text.empty() && is_space(text.front())) text.remove_prefix(1);
    while (!text.empty() && is_space(text.back())) text.remove_suffix(1);
    if (text.empty() || ((text.front() | text.back()) & 0x80) == 0) break;
    for (const std::string_view space : kWideSpaces) {
      if (text.starts_with(space)) text.remove_prefix(space.size());
      if (text.ends_with(space)) text.remove_suffix(space.size());
    }
  }
  return text;
}

std::string folded(std::string_view text) {
  std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> normal(nullptr, std::free);
  if (!is_ascii(text)) {
    normal.reset(utf8proc_NFKC_Casefold(reinterpret_cast<const utf8proc_uint8_t*>(std::string(text).c_str())));
    if (normal) text = reinterpret_cast<const char*>(normal.get());  // Null if it is not UTF-8.
  }
  std::string result;
  for (const char letter : stripped(text)) {
    if (!is_space(letter)) {
      result += is_upper(letter) ? static_cast<char>(letter - 'A' + 'a') : letter;
    } else if (!result.ends_with(' ')) {
      result += ' ';
    }
  }
  return result;
}

std::vector<std::string> words_in(std::string_view name) {
  std::string spaced;
  char last = ' ';
  for (const char letter : name) {
    if ((is_lower(last) && is_upper(letter)) || is_digit(last) != is_digit(letter)) spaced += ' ';
    spaced += last = letter;
  }
  std::vector<std::string> words(1);
  for (const char letter : folded(spaced)) {
    if (is_lower(letter) || is_digit(letter) || (letter & 0x80) != 0) {
      words.back() += letter;
    } else if (!words.back().empty()) {
      words.emplace_back();
    }
  }
  if (words.back().empty()) words.pop_back();
  return words;
}

bool is_among(std::string_view word, std::string_view words) {
  if (word.empty() || word.find(' ') != kNone) return false;
  for (size_t start = 0; (start = words.find(word, start)) != kNone; ++start) {
    const size_t end = start + word.size();
    if ((start == 0 || words[start - 1] == ' ') && (end == words.size() || words[end] == ' ')) return true;
  }
  return false;
}

std::optional<double> parse_number(std::string_view cell, char mark) {
  if (cell.empty() || is_lower(cell.front()) || is_upper(cell.front())) return std::nullopt;
  if (mark == '.') {
    if (const std::optional<double> value = parse_plain(cell)) return value;
  }
  std::string text = is_ascii(cell) ? std::string(cell) : with_ascii_numerals(cell);
  const char other = mark == '.' ? ',' : '.';
  const size_t start = text.starts_with('-') || text.starts_with('+') ? 1 : 0;
  size_t end = std::min(text.find_first_not_of(kDigits, start), text.size());
  if (const char separator = text[end]; separator == other || separator == ' ' || separator == '\'') {
    if (end == start || end - start > 3 || text[start] == '0') return std::nullopt;
    for (; text[end] == separator; end += 3) {
      text.erase(end, 1);
      if (std::min(text.find_first_not_of(kDigits, end), text.size()) != end + 3) return std::nullopt;
    }
  }
  if (text[end] == other) return std::nullopt;
  if (text[end] == mark) text[end] = '.';
  return parse_plain(text);
}

std::optional<double> parse_number(std::string_view cell) {
  const std::optional<double> value = parse_number(cell, '.');
  return value ? value : parse_number(cell, ',');
}

std::optional<bool> parse_flag(std::string_view cell) {
  if (cell == "0" || cell == "1") return cell == "1";
  if (const std::optional<double> value = parse_number(cell)) {
    return *value == 0 || *value == 1 ? std::optional(*value == 1) : std::nullopt;
  }
  if (cell.size() > kLongestKeyword) return std::nullopt;
  // A spreadsheet saves TRUE and FALSE in its user's language.
  const std::string word = folded(cell);
  if (is_among(word, "true yes y wahr vrai verdadero verdadeiro vero waar")) return true;
  if (is_among(word, "false no n falsch faux falso onwaar")) return false;
  return std::nullopt;
}

bool means_missing(std::string_view cell) {
  if (cell.starts_with('#') && cell.size() > 3 && (cell.ends_with('!') || cell.ends_with('?'))) return true;
  return cell == "NA" || (cell.size() <= 4 && is_among(folded(cell), "nan n/a #n/a <na> null"));
}

void ColumnSummary::add(int64_t row, std::string_view cell) {
  if (cell.empty()) return;
  if (filled_++ == 0) first_ = cell;
  varies_ = varies_ || cell != first_;
  if (add_number(row, cell)) return;
  if (!first_word_) first_word_ = {row, std::string(cell)};
  if (has_photo_extension(cell)) {
    ++photos_;
  } else if (means_missing(cell)) {
    ++missing_;
  } else if (is_quantity(cell)) {
    ++quantities_;
  } else if (parse_flag(cell)) {
    ++flags_;
  } else if (cell.size() <= kLongestKeyword &&
             is_among(folded(cell), "train training trainval val valid validation dev eval test testing holdout")) {
    ++splits_;
  }
}

bool ColumnSummary::add_number(int64_t row, std::string_view cell) {
  const bool has_point = cell.find('.') != kNone;
  const bool has_comma = cell.find(',') != kNone;
  const std::optional<double> with_point = parse_number(cell, '.');
  const std::optional<double> with_comma = has_point || has_comma ? parse_number(cell, ',') : with_point;
  if (!with_point && !with_comma) return false;
  if (!with_point || !with_comma) {
    ++(with_point ? point_ : comma_).proofs;
    if (with_point ? has_comma : has_point) (with_point ? comma_ : point_).separates_thousands = true;
  } else if (!has_point && !has_comma) {
    has_plain_numbers_ = true;
  } else if (Mark& own = has_point ? point_ : comma_; !own.ambiguous) {
    own.ambiguous = {row, std::string(cell)};
  }
  if (with_point && *with_point != std::floor(*with_point)) point_.gives_fraction = true;
  if (with_comma && *with_comma != std::floor(*with_comma)) comma_.gives_fraction = true;

  const double value = with_point ? *with_point : *with_comma;
  if (numbers_++ == 0) least_ = most_ = value;
  least_ = std::min(least_, value);
  most_ = std::max(most_, value);
  sum_ += value;
  if (value == 0 || value == 1) ++bits_;
  return true;
}

ColumnSummary::Kind ColumnSummary::kind() const {
  const int64_t present = filled_ - missing_;
  if (present == 0) return Kind::kEmpty;
  if (bits_ == numbers_ && 2 * (bits_ + flags_) > present) return Kind::kFlags;
  return 2 * (numbers_ + quantities_) >= present ? Kind::kNumbers : Kind::kText;
}

bool ColumnSummary::counts_rows() const {
  constexpr int64_t kLeastRows = 8;
  return numbers_ >= kLeastRows && !point_.gives_fraction && most_ - least_ + 1 == numbers_ &&
         2 * sum_ == numbers_ * (least_ + most_);
}

}  // namespace traind
