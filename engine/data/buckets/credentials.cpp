#include "engine/data/buckets/credentials.h"

#include <fcntl.h>

#include <algorithm>

#include "base/file.h"
#include "base/text.h"
#include "engine/data/text_file.h"

namespace traind {

Credentials CredentialCache::get(Retries& retries) {
  const std::scoped_lock lock(mutex_);
  if (Clock::now() < expiry_) return current_;
  Credentials found = find_(retries);
  for (std::string* text : {&found.key_id, &found.secret, &found.token}) {
    *text = trimmed(std::move(*text));
    // They go into headers.
    if (std::ranges::any_of(*text, [](unsigned char letter) { return letter < ' '; })) {
      fail(ErrorCode::kFailedPrecondition, "the keys from {} hold a line break", found.origin);
    }
  }
  current_ = std::move(found);
  expiry_ = Clock::now() + current_.lifetime;
  return current_;
}

void CredentialCache::forget() {
  const std::scoped_lock lock(mutex_);
  expiry_ = {};
}

std::string CredentialCache::origin() {
  const std::scoped_lock lock(mutex_);
  return current_.origin;
}

std::string fetch_credentials(const HttpRequest& request, std::string_view service, Retries& retries) {
  std::optional<HttpReply> reply;
  while (!reply) reply = retries.send(request);
  if (!reply->is_success()) {
    fail(ErrorCode::kFailedPrecondition, "{} gives no keys (HTTP {}); the daemon's may have expired or been revoked",
         service, reply->status);
  }
  return std::move(reply->body);
}

std::string read_settings_file(const std::string& path) {
  constexpr int64_t kMostBytes = 4 << 20;
  try {
    return read_text(File::open(path, O_RDONLY), kMostBytes);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kNotFound) return "";
    throw Error(ErrorCode::kFailedPrecondition, error.what());
  }
}

}  // namespace traind
