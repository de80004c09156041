#pragma once

#include <chrono>
#include <functional>

#include "server/http/exchange.h"
#include "server/http/socket.h"

namespace traind {

// It is called on many threads at once.
using HttpHandler = std::function<void(HttpExchange&)>;

struct HttpTimeouts {
  // For the whole of a request's headers, the wait for them and the handshake included.
  std::chrono::milliseconds headers = std::chrono::seconds(10);
  // How long a client may send nothing of a body, or take nothing of a response.
  std::chrono::milliseconds stall = std::chrono::seconds(60);
};

// Serves the socket's requests one after another, until the client leaves or a response must be the last.
void serve_connection(Socket& socket, const HttpHandler& handle, const HttpTimeouts& timeouts);

}  // namespace traind
