#pragma once

// Paths that stand for several files: globs such as "train-*.tar", and ranges such as "{000..127}.tar".

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace traind {

inline constexpr int64_t kMaxShards = 1'000'000;

// Whether it has any of `*`, `?`, `[` and `{`.
bool has_pattern_letters(std::string_view path);

// The deepest folder of `path` that is meant literally, or all of `path` if it is no pattern. A name with pattern
// letters is meant literally if `exists` finds it. Empty if a relative path starts with a pattern.
std::string literal_part(std::string path, const std::function<bool(const std::string&)>& exists);

// The texts that the ranges and lists in braces stand for, as in a shell. Refuses malformed braces, and too many texts.
std::vector<std::string> expand_braces(std::string_view text);

}  // namespace traind
