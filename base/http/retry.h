#pragma once

// When to send a request again, and how long to wait first.

#include <curl/curl.h>

#include <chrono>

namespace traind {

using RetrySeconds = std::chrono::duration<double>;

// Truncated exponential backoff with jitter. The caller decides when to give up.
class Backoff {
 public:
  Backoff(RetrySeconds first, RetrySeconds longest) : ceiling_(first), longest_(longest) {}

  // A random time in the upper half of a ceiling that doubles with each call, and no less than the server has `asked`.
  RetrySeconds next(RetrySeconds asked = {});

 private:
  RetrySeconds ceiling_;
  RetrySeconds longest_;
};

// Whether the failure may be gone at the next try, as a reset or a timeout may and a bad certificate will not.
bool may_pass(CURLcode result);
// True of 408, 429, and those 5xx that do not say that the server can never do it.
bool may_pass_status(long status);

// What the last reply's Retry-After asks for, in either of its forms. Zero if it has none.
RetrySeconds retry_after(CURL* curl);

}  // namespace traind
