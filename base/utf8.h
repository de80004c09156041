#pragma once

#include <string>
#include <string_view>

namespace traind {

// Drops what is not UTF-8. File names may hold any bytes, and protobuf strings may not.
std::string valid_utf8(const std::string& bytes);

// Writes each byte that is not UTF-8 as "\xe9", so that names which differ only in such bytes stay apart.
std::string escaped_utf8(std::string_view bytes);

}  // namespace traind
