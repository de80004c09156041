#include "server/service/tokens.h"

#include <fmt/format.h>
#include <openssl/crypto.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "base/error.h"
#include "base/sha256.h"
#include "proto/timestamp.h"
#include "server/store/accounts.h"
#include "server/strings.h"

namespace traind {
namespace {

constexpr std::array kRoleNames{"viewer", "member", "admin"};
constexpr size_t kMaxNameBytes = 64;
constexpr size_t kMaxTokens = 10'000;
// With about 228 random bits, a secret needs neither a salt nor a slow hash. The prefix lets scanners find one.
constexpr size_t kSecretLetters = 48;
constexpr const char* kSecretPrefix = "traind_";

bool are_same_but_for_case(std::string_view one, std::string_view other) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  return std::ranges::equal(one, other, {}, lower, lower);
}

Role parse_role(const std::string& name) {
  const auto* found = std::ranges::find(kRoleNames, name);
  if (found == kRoleNames.end()) refuse(R"(role is {:?}; it is "viewer", "member" or "admin")", name.substr(0, 32));
  return static_cast<Role>(found - kRoleNames.begin());
}

void check_token_name(const std::string& name) {
  const auto is_plain = [](unsigned char letter) { return letter < 128 && std::isalnum(letter) != 0; };
  const auto is_allowed = [&](char letter) {
    return is_plain(letter) || std::string_view("._-@").find(letter) != std::string_view::npos;
  };
  if (name.empty() || name.size() > kMaxNameBytes || !is_plain(name.front()) ||
      !std::ranges::all_of(name, is_allowed)) {
    refuse(R"(a token's name has 1 to {} of A-Z, a-z, 0-9 and "._-@", and starts with a letter or a digit)",
           kMaxNameBytes);
  }
  if (are_same_but_for_case(name, kAdminName)) {
    refuse("{} is the name of the daemon's own token; a token of another name can have the role admin", kAdminName);
  }
}

void check_name_is_free(const std::string& name, const std::vector<TokenRecord>& records) {
  for (const auto& [token, digest] : records) {
    if (!are_same_but_for_case(token.name(), name)) continue;
    if (token.name() != name) refuse("{} differs only in case from the name {}", name, token.name());
    if (token.has_revoke_time()) return;
    fail(ErrorCode::kFailedPrecondition, "{} has a token already; to replace it, revoke it first", name);
  }
  if (records.size() >= kMaxTokens) fail(ErrorCode::kResourceExhausted, "{} names are the limit", kMaxTokens);
}

}  // namespace

const char* role_name(Role role) { return kRoleNames.at(static_cast<size_t>(role)); }

Tokens::Tokens(Store& store, std::string_view own_secret) : store_(store), own_digest_(Sha256::of(own_secret)) {
  if (!std::ranges::all_of(own_secret, [](char symbol) { return symbol >= ' ' && symbol <= '~'; })) {
    refuse("the token must be one line of printable ASCII, as it travels in a header");
  }
  for (const auto& [token, digest] : stored_tokens(store)) {
    Named& named = by_digest_[digest] = {token.name(), parse_role(token.role())};
    if (token.has_revoke_time()) named.revocation.request_stop();
  }
}

Tokens::Holder Tokens::holder_of(std::string_view authorization) const {
  constexpr std::string_view kScheme = "Bearer ";
  const bool bearer = are_same_but_for_case(authorization.substr(0, kScheme.size()), kScheme);
  if (bearer) {
    const std::string digest = Sha256::of(authorization.substr(kScheme.size()));
    // The operator may have chosen a weak secret, so not even its digest may show in the time.
    if (CRYPTO_memcmp(digest.data(), own_digest_.data(), digest.size()) == 0) return {kAdminName, Role::kAdmin};
    const std::lock_guard lock(mutex_);
    if (const auto found = by_digest_.find(digest); found != by_digest_.end()) {
      return {found->second.name, found->second.role, found->second.revocation.get_token()};
    }
  }
  fail(ErrorCode::kUnauthenticated,
       "{}; use one from `trainctl token create`, or the daemon's own: its $TRAIND_TOKEN, or else the file `token` in "
       "its state directory",
       bearer ? "the token is wrong" : "the call has no bearer token");
}

v1::Token Tokens::create(const v1::CreateTokenRequest& request, const Caller& caller) {
  const std::string& name = request.name();
  check_token_name(name);
  const Role role = request.role().empty() ? Role::kMember : parse_role(request.role());
  const std::lock_guard changing(change_mutex_);
  check_name_is_free(name, stored_tokens(store_));
  const std::string secret = kSecretPrefix + random_name(kSecretLetters);
  const std::string digest = Sha256::of(secret);
  v1::Token token;
  token.set_name(name);
  token.set_role(role_name(role));
  *token.mutable_create_time() = timestamp_now();
  store_token(store_, {token, digest});
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(by_digest_, [&](const auto& entry) { return entry.second.name == name; });
    by_digest_[digest] = {name, role};
  }
  caller.record("", fmt::format("{}, as {}", name, token.role()));
  token.set_jobs(count_jobs_of(store_, name));
  token.set_token(secret);
  return token;
}

v1::ListTokensResponse Tokens::list(const v1::ListTokensRequest& /*request*/) const {
  v1::ListTokensResponse response;
  for (TokenRecord& record : stored_tokens(store_)) *response.add_tokens() = std::move(record.token);
  return response;
}

v1::Token Tokens::revoke(const v1::RevokeTokenRequest& request, const Caller& caller) {
  if (request.name() == kAdminName) {
    refuse("the daemon's own token cannot be revoked; change its $TRAIND_TOKEN or delete its file, and restart it");
  }
  const std::lock_guard changing(change_mutex_);
  std::vector<TokenRecord> records = stored_tokens(store_);
  const auto record = std::ranges::find(records, request.name(), [](const auto& one) { return one.token.name(); });
  // The name is not repeated, as it may be a secret that was given in its place.
  if (record == records.end()) fail(ErrorCode::kNotFound, "no token has that name; `trainctl token list` shows them");
  if (record->token.has_revoke_time()) return record->token;

  std::stop_source revocation;
  {
    const std::lock_guard lock(mutex_);
    revocation = by_digest_.at(record->sha256).revocation;
  }
  revocation.request_stop();
  caller.record("", request.name());
  *record->token.mutable_revoke_time() = timestamp_now();
  about("the token is refused only until the daemon restarts, so revoke it again",
        [&] { store_token(store_, *record); });
  return record->token;
}

}  // namespace traind
