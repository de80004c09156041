#include "base/http/retry.h"

#include <algorithm>
#include <random>

namespace traind {

RetrySeconds Backoff::next(RetrySeconds asked) {
  thread_local std::minstd_rand random(std::random_device{}());
  const RetrySeconds ceiling = std::min(ceiling_, longest_);
  ceiling_ = 2 * ceiling;
  return std::max(asked, ceiling * std::uniform_real_distribution(0.5, 1.0)(random));
}

bool may_pass(CURLcode result) {
  switch (result) {
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT:
    case CURLE_SSL_CONNECT_ERROR:
    case CURLE_OPERATION_TIMEDOUT:
    case CURLE_SEND_ERROR:
    case CURLE_RECV_ERROR:
    case CURLE_GOT_NOTHING:
    case CURLE_WEIRD_SERVER_REPLY:
    case CURLE_PARTIAL_FILE:
    case CURLE_HTTP2:
    case CURLE_HTTP2_STREAM: return true;
    default: return false;
  }
}

bool may_pass_status(long status) {
  return status == 408 || status == 429 || (status >= 500 && status != 501 && status != 505);
}

RetrySeconds retry_after(CURL* curl) {
  curl_off_t seconds = 0;
  curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &seconds);
  return RetrySeconds(std::max<curl_off_t>(seconds, 0));
}

}  // namespace traind
