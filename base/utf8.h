#pragma once

#include <string>

namespace traind {

// Drops what is not UTF-8. File names may hold any bytes, and protobuf strings may not.
std::string valid_utf8(const std::string& bytes);

}  // namespace traind
