#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace traind {

// Formats a size for people: "512 B", "1.5 GiB".
std::string format_bytes(int64_t bytes);

// Reads "8GiB", "1.5 GB" or "4096". Refuses anything else.
int64_t parse_bytes(std::string_view text);

// The candidate that takes the fewest edits to reach from `word`; empty if there are no candidates.
std::string nearest(std::string_view word, std::span<const std::string> candidates);

// Removes trailing white space.
std::string trimmed(std::string text);

// Reads decimal digits and nothing else.
std::optional<int64_t> parse_count(std::string_view text);

}  // namespace traind
