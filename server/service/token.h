#pragma once

#include <array>
#include <string_view>

namespace traind {

// The secret that callers must show. Only its digest is kept.
class Token {
 public:
  explicit Token(std::string_view secret);

  // Throws kUnauthenticated unless `authorization` is "Bearer SECRET". The comparison takes constant time.
  void check(std::string_view authorization) const;

 private:
  std::array<unsigned char, 32> digest_;
};

}  // namespace traind
