#include "server/http/http_server.h"

#include <algorithm>
#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "server/http/connection.h"
#include "server/log.h"

namespace traind {
namespace {

using namespace std::chrono_literals;
namespace asio = boost::asio;

// Clients past the limit are told so, this many at a time. The rest are dropped.
constexpr size_t kMaxRefusals = 16;

void refuse_client(HttpExchange& exchange) {
  HttpResponse refusal = error_response({grpc::UNAVAILABLE, "too many connections are open"});
  refusal.headers = {{"Connection", "close"}, {"Retry-After", "1"}};
  exchange.respond(refusal);
}

std::unique_ptr<asio::ssl::context> make_tls_context(const TlsIdentity& identity) try {
  auto context = std::make_unique<asio::ssl::context>(asio::ssl::context::tls_server);
  context->set_options(asio::ssl::context::no_tlsv1 | asio::ssl::context::no_tlsv1_1);
  context->use_certificate_chain(asio::buffer(identity.chain));
  context->use_private_key(asio::buffer(identity.key), asio::ssl::context::pem);
  return context;
} catch (const boost::system::system_error& error) {
  refuse("--tls-cert cannot be used: {}", error.what());
}

}  // namespace

class HttpServer::Clients {
 public:
  explicit Clients(Options options)
      : options_(std::move(options)), tls_(options_.tls ? make_tls_context(*options_.tls) : nullptr) {}

  ~Clients() {
    std::unique_lock lock(mutex_);
    for (const auto how : {Socket::Tcp::shutdown_receive, Socket::Tcp::shutdown_both}) {
      for (const Client& client : clients_) {
        if (client.socket) client.socket->shut_down(how);
      }
      client_left_.wait_for(lock, 1s, [&] { return std::ranges::all_of(clients_, &Client::has_left); });
    }
  }

  void admit(int descriptor) try {
    const std::lock_guard lock(mutex_);
    clients_.remove_if(std::mem_fn(&Client::has_left));
    const size_t refused = std::ranges::count_if(clients_, &Client::is_refused);
    const bool is_full = clients_.size() - refused >= options_.max_connections;
    auto socket =
        std::make_shared<Socket>(timers_, descriptor, tls_.get(), is_full ? HttpTimeouts{1s, 1s} : options_.timeouts);
    if (is_full && refused >= kMaxRefusals) return;
    std::list<Client> added;
    Client& client = added.emplace_back(Client{std::move(socket), is_full});
    client.thread = std::jthread([this, &client] { serve(client); });
    clients_.splice(clients_.end(), added);
  } catch (const std::exception& error) {
    log_warning("an HTTP connection cannot be served: {}", error.what());
  }

 private:
  struct Client {
    std::shared_ptr<Socket> socket;  // Reset as the thread's last act.
    bool is_refused = false;
    std::jthread thread;

    bool has_left() const { return !socket; }
  };

  void serve(Client& client) {
    serve_connection(*client.socket, client.is_refused ? refuse_client : options_.handler);
    const std::lock_guard lock(mutex_);
    client.socket.reset();
    client_left_.notify_all();
  }

  const Options options_;
  const std::unique_ptr<asio::ssl::context> tls_;
  asio::thread_pool timers_{1};
  std::mutex mutex_;
  std::condition_variable client_left_;
  std::list<Client> clients_;
};

HttpServer::HttpServer(const Address& address, Options options)
    : clients_(std::make_unique<Clients>(std::move(options))), listener_(address, "HTTP", "--http") {
  listener_.start([this](int descriptor) { clients_->admit(descriptor); });
}

HttpServer::~HttpServer() = default;

}  // namespace traind
