#include "engine/data/label_names.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <tuple>

#include "base/error.h"
#include "base/limits.h"
#include "base/text.h"
#include "base/utf8.h"
#include "engine/data/cells.h"

namespace traind {
namespace {

// Its plain digits, if it is a whole number that a double holds exactly.
std::optional<std::string> as_whole_number(std::string_view label) {
  const std::optional<double> value = parse_number(label);
  if (!value || *value != std::floor(*value) || std::abs(*value) > 1e15) return std::nullopt;
  return std::to_string(static_cast<int64_t>(*value));
}

// Letters, and symbols such as the genotypes AA and Aa.
bool case_may_matter(const std::string& label) {
  const auto letters = std::ranges::count_if(label, [](char byte) { return (byte & 0xc0) != 0x80; });
  return letters <= 2 && !label.ends_with('.') && !parse_number(label) && !is_among(folded(label), "no ok");
}

bool is_quote(char letter) { return letter == '\'' || letter == '"'; }

// What is between the brackets, if the cell is a list of strings or of numbers.
std::optional<std::string_view> items_of(std::string_view cell) {
  if (cell.size() < 2 || !is_among(std::string{cell.front(), cell.back()}, "[] () {}")) return std::nullopt;
  const std::string_view items = stripped(cell.substr(1, cell.size() - 2));
  const bool is_list = items.find_first_not_of("0123456789, ") == std::string_view::npos || is_quote(items.front());
  return is_list ? std::optional(items) : std::nullopt;
}

}  // namespace

std::string label_key(std::string_view label) {
  if (std::optional<std::string> whole = as_whole_number(label)) return std::move(*whole);
  std::string key = folded(label);
  if (key.size() > 1 && key.ends_with('.')) key.pop_back();
  return key;
}

std::vector<std::string_view> split_labels(std::string_view cell, std::string_view separator) {
  // Nobody means "a, b" to be two labels and "a,b" to be one.
  if (is_among(stripped(separator), ", ; |")) separator = stripped(separator);
  const std::optional<std::string_view> items = items_of(cell);
  cell = items.value_or(cell);
  std::vector<std::string_view> parts;
  for (size_t start = 0; start < cell.size();) {
    const size_t end = std::min(cell.find(separator, start), cell.size());
    std::string_view part = stripped(cell.substr(start, end - start));
    if (items && part.size() > 1 && is_quote(part.front()) && part.back() == part.front()) {
      part = stripped(part.substr(1, part.size() - 2));
    }
    if (!part.empty()) parts.push_back(part);
    start = end + separator.size();
  }
  return parts;
}

uint32_t LabelNames::add(std::string_view spelling, int64_t row) {
  const auto [entry, is_new] = numbers_.try_emplace(std::string(spelling), spellings_.size());
  if (is_new) {
    if (valid_utf8(entry->first) != spelling) {
      refuse(R"("{}" is not UTF-8; save the file as CSV in UTF-8)", escaped_utf8(spelling));
    }
    if (means_missing(spelling)) refuse("{:?} stands for a missing value; if it is a class, rename it", spelling);
    if (std::ssize(spellings_) == kMaxClasses) refuse("there are over {} labels, which is the limit", kMaxClasses);
    spellings_.push_back({entry->first, row});
  }
  ++spellings_[entry->second].count;
  return entry->second;
}

LabelNames::Classes LabelNames::find_classes(bool trusts_case) const {
  std::map<std::string, std::vector<const Spelling*>> by_key;
  for (const Spelling& spelling : spellings_) by_key[label_key(spelling.text)].push_back(&spelling);
  const bool are_numbers =
      std::ranges::all_of(spellings_, [](const Spelling& one) { return parse_number(one.text).has_value(); });

  Classes classes;
  std::map<std::pair<double, std::string>, std::vector<const Spelling*>> sorted;
  for (auto& [key, alike] : by_key) {
    std::ranges::sort(alike, {},
                      [](const Spelling* one) { return std::tuple(-one->count, std::string_view(one->text)); });
    const Spelling& usual = *alike.front();
    const Spelling& rarest = *alike.back();
    if (alike.size() > 1 && std::ranges::all_of(alike, case_may_matter, &Spelling::text)) {
      if (!trusts_case) {
        refuse(
            "{:?} in row {} and {:?} in row {} differ only in case; if they are two classes, set task, and if they "
            "are one, spell them alike",
            usual.text, usual.first_row, rarest.text, rarest.first_row);
      }
      for (const Spelling* one : alike) sorted[{0, one->text}] = {one};
      continue;
    }
    const bool has_only_digits = usual.text.find_first_not_of("0123456789") == std::string::npos;
    const std::string name = are_numbers && !has_only_digits ? key : usual.text;
    if (alike.size() > 1 && !are_numbers && classes.warnings.empty()) {
      classes.warnings.push_back(
          fmt::format("labels that differ only in case or spaces are one: {:?} in row {} is {:?}", rarest.text,
                      rarest.first_row, name));
    }
    sorted[{are_numbers ? *parse_number(usual.text) : 0, name}] = std::move(alike);
  }
  classes.by_spelling.resize(spellings_.size());
  for (const auto& [order, alike] : sorted) {
    for (const Spelling* one : alike) classes.by_spelling[one - spellings_.data()] = std::ssize(classes.names);
    classes.names.push_back(order.second);
  }
  return classes;
}

LabelNames::Classes LabelNames::match_classes(const std::vector<std::string>& known) const {
  std::map<std::string_view, int32_t> by_name;
  std::multimap<std::string, int32_t> by_key;
  for (int32_t label = 0; label < std::ssize(known); ++label) {
    by_name.emplace(known[label], label);
    by_key.emplace(label_key(known[label]), label);
  }
  Classes classes{known};
  for (const Spelling& spelling : spellings_) {
    const auto same = by_name.find(spelling.text);
    const std::string key = label_key(spelling.text);
    if (same == by_name.end() && by_key.count(key) != 1) {
      refuse("row {} has the label {:?}, which the training set lacks; its nearest is {:?}", spelling.first_row,
             spelling.text, nearest(spelling.text, known));
    }
    classes.by_spelling.push_back(same != by_name.end() ? same->second : by_key.find(key)->second);
  }
  return classes;
}

std::optional<LabelNames::List> LabelNames::find_list(std::string_view separators, std::string_view weak) const {
  for (const char& separator : separators) {
    const auto parts_of = [&](const Spelling& one) {
      const std::vector<std::string_view> parts = split_labels(one.text, {&separator, 1});
      return std::set(parts.begin(), parts.end());
    };
    std::unordered_map<std::string_view, int> uses;
    for (const Spelling& spelling : spellings_) {
      for (const std::string_view part : parts_of(spelling)) ++uses[part];
    }
    const bool is_weak = weak.find(separator) != std::string_view::npos;
    const auto recurs = [&](std::string_view part) {
      return is_weak ? numbers_.contains(std::string(part)) : uses[part] > 1;
    };
    for (const Spelling& spelling : spellings_) {
      const std::set<std::string_view> parts = parts_of(spelling);
      if (parts.size() > 1 && std::ranges::all_of(parts, recurs)) {
        return List{spelling.first_row, spelling.text, separator};
      }
    }
  }
  return std::nullopt;
}

int64_t LabelNames::bytes() const {
  constexpr int64_t kPerSpelling = 512;  // With the maps that find its class.
  int64_t total = 0;
  for (const Spelling& spelling : spellings_) total += kPerSpelling + 4 * std::ssize(spelling.text);
  return total;
}

}  // namespace traind
