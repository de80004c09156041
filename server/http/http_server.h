#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "base/address.h"
#include "server/tls.h"

namespace traind {

// Serves /metrics, /healthz and /readyz on a thread of its own, until it is destroyed.
class HttpServer {
 public:
  struct Options {
    // Both are called on the server's thread.
    std::function<std::string()> metrics;
    std::function<bool()> is_ready;
    int max_connections = 256;
    // For a handshake, for a request's headers to arrive, and again for its response to be taken.
    std::chrono::milliseconds timeout = std::chrono::seconds(10);
    std::optional<TlsIdentity> tls;
  };

  // Throws if it cannot listen.
  HttpServer(Address address, Options options);
  ~HttpServer();

  // With the port that was really bound.
  const Address& address() const { return address_; }

 private:
  class Listener;

  Address address_;
  std::unique_ptr<Listener> listener_;
};

}  // namespace traind
