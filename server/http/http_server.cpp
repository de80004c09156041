#include "server/http/http_server.h"

#include <utility>  // Boost 1.74 uses std::exchange without it.

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>
#include <optional>
#include <thread>
#include <tuple>

#include "base/error.h"
#include "server/log.h"

namespace traind {
namespace {

using namespace std::chrono_literals;
namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;
using Request = http::request<http::empty_body>;
using Response = http::response<http::string_body>;

constexpr size_t kMaxHeaderBytes = 16 << 10;
constexpr auto kLinger = 1s;
constexpr auto kAcceptPause = 100ms;

Response make_response(http::status status, const char* content_type, std::string body) {
  Response response(status, 11, std::move(body));
  response.set(http::field::content_type, content_type);
  response.prepare_payload();
  return response;
}

// `message` is a literal that needs no escaping.
Response error_response(http::status status, const char* code_name, const char* message) {
  return make_response(status, "application/json",
                       fmt::format(R"({{"error": {{"code": {}, "status": "{}", "message": "{}"}}}})"
                                   "\n",
                                   static_cast<int>(status), code_name, message));
}

Response route(const Request& request, const HttpServer::Options& options) {
  const auto path = request.target().substr(0, request.target().find('?'));
  if (path != "/metrics" && path != "/healthz" && path != "/readyz") {
    return error_response(http::status::not_found, "NOT_FOUND", "this port serves /metrics, /healthz and /readyz");
  }
  if (request.method() != http::verb::get && request.method() != http::verb::head) {
    Response refusal = error_response(http::status::method_not_allowed, "UNIMPLEMENTED", "use GET");
    refusal.set(http::field::allow, "GET, HEAD");
    return refusal;
  }
  if (path == "/readyz" && !options.is_ready()) {
    return error_response(http::status::service_unavailable, "UNAVAILABLE", "the daemon is shutting down");
  }
  if (path != "/metrics") return make_response(http::status::ok, "text/plain", "ok\n");
  try {
    return make_response(http::status::ok, "text/plain; version=0.0.4; charset=utf-8", options.metrics());
  } catch (const std::exception& error) {
    log_warning("/metrics failed: {}", error.what());
    return error_response(http::status::internal_server_error, "INTERNAL", "see the daemon's log");
  }
}

using TlsStream = asio::ssl::stream<tcp::socket&>;

// One client. It lives for as long as an operation on its socket is pending.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(tcp::socket socket, const HttpServer::Options& options, int& open_connections)
      : socket_(std::move(socket)), timer_(socket_.get_executor()), options_(options), open_(++open_connections) {}
  Connection(const Connection&) = delete;
  ~Connection() { --open_; }

  void start() {
    if (open_ <= options_.max_connections) return read();
    write(error_response(http::status::service_unavailable, "UNAVAILABLE", "too many connections are open"), false);
  }

  // A client too many is dropped, as a refusal would first cost a handshake.
  void start(asio::ssl::context& tls) {
    if (open_ > options_.max_connections) return;
    close_after(options_.timeout);
    tls_.emplace(socket_, tls).async_handshake(TlsStream::server, [self = shared_from_this()](error_code error) {
      if (!error) self->read();
    });
  }

 private:
  using Handler = std::function<void(error_code, size_t)>;

  void close_after(std::chrono::milliseconds timeout) {
    timer_.expires_after(timeout);
    timer_.async_wait([weak = weak_from_this()](error_code error) {
      if (const auto self = weak.lock(); self && !error) std::ignore = self->socket_.close(error);
    });
  }

  void read() {
    parser_.emplace().header_limit(kMaxHeaderBytes);
    close_after(options_.timeout);
    const Handler then = [self = shared_from_this()](error_code error, size_t bytes) { self->answer(error, bytes); };
    tls_ ? http::async_read_header(*tls_, buffer_, *parser_, then)
         : http::async_read_header(socket_, buffer_, *parser_, then);
  }

  void answer(error_code error, size_t header_bytes) {
    // The parser's own limit leaves out the fields that it has already consumed.
    if (error == http::error::header_limit || header_bytes > kMaxHeaderBytes) {
      return write(error_response(http::status::request_header_fields_too_large, "INVALID_ARGUMENT",
                                  "the headers are larger than 16 KiB"),
                   false);
    }
    if (error == http::error::end_of_stream || !socket_.is_open()) return;
    if (error) return write(error_response(http::status::bad_request, "INVALID_ARGUMENT", "this is not HTTP/1"), false);
    const Request& request = parser_->get();
    Response response = route(request, options_);
    response.version(request.version());
    if (request.method() == http::verb::head) response.body().clear();
    write(std::move(response), request.keep_alive() && parser_->is_done());  // No route reads a body.
  }

  void write(Response response, bool keep_alive) {
    response_ = std::move(response);
    response_.keep_alive(keep_alive);
    close_after(options_.timeout);
    const Handler then = [self = shared_from_this(), keep_alive](error_code error, size_t) {
      if (!error) keep_alive ? self->read() : self->finish();
    };
    tls_ ? http::async_write(*tls_, response_, then) : http::async_write(socket_, response_, then);
  }

  void finish() {
    close_after(kLinger);
    const auto hang_up = [self = shared_from_this()](error_code error) {
      std::ignore = self->socket_.shutdown(tcp::socket::shutdown_send, error);
      self->drain();
    };
    tls_ ? tls_->async_shutdown(hang_up) : hang_up({});
  }

  // Closing with input unread would reset the connection, and the client could lose the response.
  void drain() {
    socket_.async_read_some(buffer_.prepare(4096), [self = shared_from_this()](error_code error, size_t) {
      if (!error) self->drain();
    });
  }

  tcp::socket socket_;
  std::optional<TlsStream> tls_;
  asio::steady_timer timer_;
  const HttpServer::Options& options_;
  int& open_;
  boost::beast::flat_buffer buffer_;
  std::optional<http::request_parser<http::empty_body>> parser_;
  Response response_;
};

std::optional<asio::ssl::context> tls_context(const std::optional<TlsIdentity>& identity) {
  if (!identity) return std::nullopt;
  asio::ssl::context context(asio::ssl::context::tls_server);
  SSL_CTX_set_min_proto_version(context.native_handle(), TLS1_2_VERSION);
  context.use_certificate_chain(asio::buffer(identity->chain));
  context.use_private_key(asio::buffer(identity->key), asio::ssl::context::pem);
  return context;
}

tcp::endpoint resolve(asio::io_context& context, const Address& address) {
  const std::string& host = address.host;
  const std::string bare = host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
  return *tcp::resolver(context).resolve(bare, std::to_string(address.port), tcp::resolver::numeric_service).begin();
}

}  // namespace

class HttpServer::Listener {
 public:
  Listener(const Address& address, Options options)
      : options_(std::move(options)),
        acceptor_(context_, resolve(context_, address)),
        port_(acceptor_.local_endpoint().port()) {
    accept();
    thread_ = std::jthread([this] { context_.run(); });
  }
  ~Listener() { context_.stop(); }

  int port() const { return port_; }

 private:
  void accept() {
    acceptor_.async_accept([this](error_code error, tcp::socket socket) {
      if (error) {  // Out of descriptors, most likely: trying again at once would spin.
        pause_.expires_after(kAcceptPause);
        return pause_.async_wait([this](error_code) { accept(); });
      }
      const auto connection = std::make_shared<Connection>(std::move(socket), options_, open_connections_);
      tls_ ? connection->start(*tls_) : connection->start();
      accept();
    });
  }

  // The context destroys the connections that are left, and they use these three.
  const Options options_;
  std::optional<asio::ssl::context> tls_ = tls_context(options_.tls);
  int open_connections_ = 0;
  asio::io_context context_;
  tcp::acceptor acceptor_;
  const int port_;
  asio::steady_timer pause_{context_};
  std::jthread thread_;
};

HttpServer::HttpServer(Address address, Options options) : address_(std::move(address)) {
  try {
    listener_ = std::make_unique<Listener>(address_, std::move(options));
  } catch (const boost::system::system_error& error) {
    fail(ErrorCode::kUnavailable, "cannot listen for HTTP on {}: {}; give another --http", address_.text(),
         error.code().message());
  }
  address_.port = listener_->port();
}

HttpServer::~HttpServer() = default;

}  // namespace traind
