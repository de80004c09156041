#include "server/http/http_server.h"

#include <sys/socket.h>

#include <algorithm>

#include "server/log.h"

namespace traind {
namespace {

using namespace std::chrono_literals;

// Clients past the limit are told so, this many at a time. The rest are dropped.
constexpr size_t kMaxRefusals = 16;

void refuse_client(HttpExchange& exchange) {
  HttpResponse refusal = error_response({grpc::UNAVAILABLE, "too many connections are open"});
  refusal.headers = {{"Connection", "close"}, {"Retry-After", "1"}};
  exchange.respond(refusal);
}

}  // namespace

HttpServer::HttpServer(const Address& address, Options options)
    : options_(std::move(options)),
      tls_(options_.tls ? make_tls_context(*options_.tls) : nullptr),
      listener_(std::in_place, address, "HTTP", "--http") {
  listener_->start([this](int descriptor) { admit(descriptor); });
}

HttpServer::~HttpServer() {
  listener_.reset();
  std::unique_lock lock(mutex_);
  const auto is_open = [](const Client& client) { return client.socket.has_value(); };
  for (const int how : {SHUT_RD, SHUT_RDWR}) {
    for (const Client& client : clients_) {
      if (is_open(client)) client.socket->shut_down(how);
    }
    client_left_.wait_for(lock, 1s, [&] { return std::ranges::none_of(clients_, is_open); });
  }
}

void HttpServer::admit(int descriptor) {
  Socket socket(descriptor, tls_);
  const std::lock_guard lock(mutex_);
  clients_.remove_if([](const Client& client) { return !client.socket; });
  const size_t refused = std::ranges::count_if(clients_, &Client::is_refused);
  const bool is_full = clients_.size() - refused >= options_.max_connections;
  if (is_full && refused >= kMaxRefusals) return;
  Client& client = clients_.emplace_back(Client{std::move(socket), is_full});
  try {
    client.thread = std::jthread([this, &client] { serve(client); });
  } catch (const std::system_error& error) {
    log_warning("there is no thread for an HTTP connection: {}", error.what());
    clients_.pop_back();
  }
}

void HttpServer::serve(Client& client) {
  if (client.is_refused) {
    serve_connection(*client.socket, refuse_client, {.headers = 1s, .stall = 1s});
  } else {
    serve_connection(*client.socket, options_.handler, options_.timeouts);
  }
  const std::lock_guard lock(mutex_);
  client.socket.reset();
  client_left_.notify_all();
}

}  // namespace traind
