#pragma once

namespace traind {

// The message of UNAUTHENTICATED for a token that was valid once.
inline constexpr const char* kRevokedToken = "the token has been revoked";

}  // namespace traind
