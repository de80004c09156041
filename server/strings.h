#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace traind {

// Unguessable, in lower-case letters and digits that are hard to mistake for each other. It starts with a letter.
std::string random_name(size_t length);

// Valid UTF-8 of at most 2 KiB, which a protobuf string and a gRPC status can both carry.
std::string as_message(std::string_view bytes);

}  // namespace traind
