#pragma once

// The daemon's keys, from where the providers' own tools look for them. A metadata service is asked only if a variable
// names it. What is wrong with them throws kFailedPrecondition, with a message that shows no secret.

#include <chrono>
#include <string>

#include "engine/data/buckets/replies.h"
#include "engine/data/buckets/retries.h"

namespace traind {

struct Credentials {
  // Both are empty for Google, and all three for anonymous requests.
  std::string key_id;
  std::string secret;
  std::string token;
  // For messages, such as "AWS_ACCESS_KEY_ID".
  std::string origin;
  // How long they may be used before they are looked up again.
  std::chrono::seconds lifetime = std::chrono::minutes(4);

  bool is_anonymous() const { return key_id.empty() && token.empty(); }
};

Credentials find_aws_credentials(Retries& retries);
Credentials find_google_credentials(Retries& retries);

// The settings of the profile that AWS_PROFILE names, or of the default one.
ReplyFields aws_profile();

// Thread-safe.
class CredentialCache {
 public:
  explicit CredentialCache(Credentials (*find)(Retries&)) : find_(find) {}

  Credentials get(Retries& retries);
  void forget();
  std::string origin();

 private:
  using Clock = std::chrono::steady_clock;

  Credentials (*find_)(Retries&);
  std::mutex mutex_;
  Credentials current_;
  Clock::time_point expiry_;
};

// The body of a successful reply from a service that gives credentials. `service` names it in messages.
std::string fetch_credentials(const HttpRequest& request, std::string_view service, Retries& retries);

// Empty if there is no such file.
std::string read_settings_file(const std::string& path);

}  // namespace traind
