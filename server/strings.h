#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace traind {

// Unguessable, in lower-case letters and digits that are hard to mistake for each other. It starts with a letter.
std::string random_name(size_t length);

// Valid UTF-8 of at most 2 KiB, which a protobuf string and a gRPC status can both carry.
std::string as_message(std::string_view bytes);

// Without white space at its end.
std::string trimmed(std::string text);

// Reads decimal digits and nothing else.
std::optional<int64_t> parse_count(std::string_view text);

// Where a server listens.
struct Address {
  // A name, an IPv4 address, or an IPv6 address in brackets.
  std::string host;
  // 0 leaves it to the system.
  int port = 0;

  // Reads HOST:PORT, and refuses anything else.
  static Address parse(std::string_view text);
  std::string text() const;
};

}  // namespace traind
