#pragma once

#include <string>
#include <string_view>

namespace traind {

// Where a server listens.
struct Address {
  // A name, an IPv4 address, or an IPv6 address in brackets.
  std::string host;
  // 0 lets the system choose a free port.
  int port = 0;

  // Reads HOST:PORT, and refuses anything else.
  static Address parse(std::string_view text);
  std::string text() const;
};

}  // namespace traind
