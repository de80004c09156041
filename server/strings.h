#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace traind {

// An unguessable name that starts with a letter, in lower-case letters and digits that are hard to confuse.
std::string random_name(size_t length);

// Cuts `bytes` down to valid UTF-8 of at most 2 KiB, which a protobuf string and a gRPC status can both carry.
std::string as_message(std::string_view bytes);

}  // namespace traind
