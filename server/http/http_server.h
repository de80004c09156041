#pragma once

#include <condition_variable>
#include <list>
#include <mutex>
#include <optional>

#include "server/http/connection.h"
#include "server/listener.h"

namespace traind {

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
  const Address& address() const { return listener_->address(); }

 private:
  struct Client {
    std::optional<Socket> socket;  // Reset as the thread's last act.
    bool is_refused = false;
    std::jthread thread;
  };

  void admit(int descriptor);
  void serve(Client& client);

  const Options options_;
  const TlsContext tls_;
  std::mutex mutex_;
  std::condition_variable client_left_;
  std::list<Client> clients_;
  std::optional<Listener> listener_;
};

}  // namespace traind
