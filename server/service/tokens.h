#pragma once

#include <map>
#include <mutex>
#include <stop_token>
#include <string>
#include <string_view>

#include "server/service/caller.h"
#include "server/store/store.h"

namespace traind {

const char* role_name(Role role);

// The daemon's own token and the named ones. Only their digests are kept. Thread-safe.
class Tokens {
 public:
  struct Holder {
    std::string name;
    Role role = Role::kViewer;
    // Stopped when the token is revoked, which it may be already.
    std::stop_token revocation;
  };

  Tokens(Store& store, std::string_view own_secret);

  // Throws kUnauthenticated unless `authorization` is "Bearer SECRET" with a secret that is or was valid. The time that
  // this takes tells nothing about any secret.
  Holder holder_of(std::string_view authorization) const;

  v1::Token create(const v1::CreateTokenRequest& request, const Caller& caller);
  v1::ListTokensResponse list(const v1::ListTokensRequest& request) const;
  // Idempotent. The token's open calls have been told to end when this returns.
  v1::Token revoke(const v1::RevokeTokenRequest& request, const Caller& caller);

 private:
  struct Named {
    std::string name;
    Role role;
    std::stop_source revocation;
  };

  Store& store_;
  const std::string own_digest_;
  // Held through create() and revoke(), which wait for the disk. Lock order: this one, then `mutex_`.
  std::mutex change_mutex_;
  mutable std::mutex mutex_;
  std::map<std::string, Named> by_digest_;
};

}  // namespace traind
