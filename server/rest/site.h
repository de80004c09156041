#pragma once

#include <functional>
#include <string>

#include "server/http/exchange.h"

namespace traind {

// What the HTTP port serves without a token: metrics, health, the API's description and the web page's files.
struct Site {
  // `metrics` and `is_ready` must be thread-safe.
  std::function<std::string()> metrics;
  std::function<bool()> is_ready;

  void serve(HttpExchange& exchange) const;
};

}  // namespace traind
