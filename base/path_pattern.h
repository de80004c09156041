#pragma once

// Paths that stand for several files: globs such as "train-*.tar", and ranges such as "{000..127}.tar".

#include <functional>
#include <string>
#include <string_view>

namespace traind {

// Whether it has any of `*`, `?`, `[` and `{`.
bool has_pattern_letters(std::string_view path);

// The deepest folder of `path` that is meant literally, or all of `path` if it is no pattern. A name with pattern
// letters is meant literally if `exists` finds it. Empty if a relative path starts with a pattern.
std::string literal_part(std::string path, const std::function<bool(const std::string&)>& exists);

}  // namespace traind
