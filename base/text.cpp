#include "base/text.h"

#include <strings.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <numeric>
#include <vector>

#include "base/error.h"

namespace traind {
namespace {

size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t replaced = diagonal + (::strncasecmp(&letter, &to[i - 1], 1) == 0 ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string format_bytes(int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB", "PiB"};
  double amount = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  return fmt::format("{:.1f} {}", amount, kUnits[unit]);
}

int64_t parse_bytes(std::string_view text) {
  constexpr std::array<std::pair<const char*, double>, 10> kUnits{{
      {"", 1},
      {"B", 1},
      {"kB", 1e3},
      {"MB", 1e6},
      {"GB", 1e9},
      {"TB", 1e12},
      {"KiB", 0x1p10},
      {"MiB", 0x1p20},
      {"GiB", 0x1p30},
      {"TiB", 0x1p40},
  }};
  double amount = 0;
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), amount);
  std::string unit(rest, text.end());
  unit.erase(0, unit.find_first_not_of(' '));
  for (const auto& [name, scale] : kUnits) {
    const double bytes = amount * scale;
    if (error == std::errc{} && strcasecmp(unit.c_str(), name) == 0 && bytes >= 0 && bytes < 0x1p62) {
      return static_cast<int64_t>(bytes);
    }
  }
  refuse("\"{}\" is not a number of bytes; write it as 512MiB, 8GiB or 8GB", text);
}

std::string nearest(std::string_view word, std::span<const std::string> candidates) {
  word = word.substr(0, 128);  // Bounds the work on a huge name.
  const auto best =
      std::ranges::min_element(candidates, {}, [&](const std::string& known) { return edit_distance(word, known); });
  return best == candidates.end() ? std::string() : *best;
}

std::string trimmed(std::string text) {
  text.erase(text.find_last_not_of(" \t\r\n") + 1);
  return text;
}

std::optional<int64_t> parse_count(std::string_view text) {
  int64_t count = 0;
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), count);
  if (error != std::errc{} || rest != text.end() || count < 0) return std::nullopt;
  return count;
}

}  // namespace traind
