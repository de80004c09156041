#include "server/service/token.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <strings.h>

#include <algorithm>
#include <string>

#include "base/error.h"

namespace traind {
namespace {

auto sha256(std::string_view text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  if (SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data()) == nullptr) {
    fail(ErrorCode::kInternal, "OpenSSL cannot compute SHA-256");
  }
  return digest;
}

}  // namespace

Token::Token(std::string_view secret) : digest_(sha256(secret)) {
  if (!std::ranges::all_of(secret, [](char symbol) { return symbol >= ' ' && symbol <= '~'; })) {
    refuse("the token must be one line of printable ASCII, as it travels in a header");
  }
}

void Token::check(std::string_view authorization) const {
  const std::string scheme = "Bearer ";
  const bool bearer = ::strcasecmp(std::string(authorization.substr(0, scheme.size())).c_str(), scheme.c_str()) == 0;
  if (bearer &&
      CRYPTO_memcmp(sha256(authorization.substr(scheme.size())).data(), digest_.data(), digest_.size()) == 0) {
    return;
  }
  fail(ErrorCode::kUnauthenticated,
       "{}; it is the daemon's $TRAIND_TOKEN, or else the file `token` in its state directory",
       bearer ? "the token is wrong" : "the call has no bearer token");
}

}  // namespace traind
