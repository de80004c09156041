#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>

#include "server/http/exchange.h"
#include "server/listener.h"
#include "server/tls.h"

namespace traind {

// It is called on many threads at once.
using HttpHandler = std::function<void(HttpExchange&)>;

struct HttpTimeouts {
  // For the whole of a request's headers, the wait for them and the handshake included.
  std::chrono::milliseconds headers = std::chrono::seconds(10);
  // How long a client may send nothing of a body, or take nothing of a response.
  std::chrono::milliseconds stall = std::chrono::seconds(60);
};

// Serves HTTP/1 until it is destroyed. Responses that are under way then have a second to end.
// Each connection has a thread, so a handler may block, and a slow client holds up no other.
class HttpServer {
 public:
  struct Options {
    HttpHandler handler;
    std::optional<TlsIdentity> tls;
    size_t max_connections = kMaxConnections;
    HttpTimeouts timeouts;
  };

  // Throws if it cannot listen.
  HttpServer(const Address& address, Options options);
  ~HttpServer();

  // With the port that was really bound.
  const Address& address() const { return listener_.address(); }

 private:
  class Clients;

  std::unique_ptr<Clients> clients_;
  Listener listener_;  // It is destroyed first, so that no client comes while the others are ended.
};

}  // namespace traind
