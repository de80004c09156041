#pragma once

#include <chrono>
#include <stop_token>
#include <string>

namespace traind {

struct PostResult {
  enum Verdict { kDelivered, kTryAgain, kRefused };
  Verdict verdict = kTryAgain;
  // What went wrong. It holds nothing of the URL or of the reply's text, which may repeat the URL.
  std::string problem;
  std::chrono::duration<double> retry_after{};
};

// Posts the JSON once, and follows no redirect. It returns at once when `stop` is requested.
PostResult post_json(const std::string& url, const std::string& delivery_id, const std::string& body,
                     const std::stop_token& stop);

}  // namespace traind
