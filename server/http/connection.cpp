#include "server/http/connection.h"

#include <poll.h>

#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/buffer_body.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/write.hpp>
#include <limits>
#include <sstream>
#include <tuple>

#include "base/error.h"
#include "server/log.h"

namespace traind {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
namespace http = beast::http;
using boost::system::error_code;

constexpr size_t kMaxHeaderBytes = 16 << 10;
constexpr size_t kBufferBytes = 60 << 10;  // Beast throws at a field of 64 KiB.

std::string_view view_of(beast::string_view text) { return {text.data(), text.size()}; }

class Exchange final : public HttpExchange {
 public:
  Exchange(Socket& socket, beast::flat_buffer& buffer) : socket_(socket), buffer_(buffer) {
    parser_.header_limit(kMaxHeaderBytes);
    parser_.body_limit(std::numeric_limits<uint64_t>::max());  // Each route has its own.
  }

  // False if there is no request to handle.
  bool read_headers(bool is_first) {
    const auto deadline = socket_.shut_down_after(socket_.timeouts.headers, Socket::Tcp::shutdown_both);
    if (is_first && socket_.tls) socket_.tls->handshake(asio::ssl::stream_base::server);
    error_code error;
    const size_t bytes = http::read_header(socket_, buffer_, parser_, error);
    // The parser's own limit leaves out the fields that it has already consumed.
    if (error == http::error::header_limit || bytes > kMaxHeaderBytes) {
      respond(error_response({grpc::INVALID_ARGUMENT, "the headers are larger than 16 KiB"}, 431));
    } else if (error && error != asio::error::connection_aborted) {
      respond(error_response({grpc::INVALID_ARGUMENT, "this is not HTTP/1; gRPC has a port of its own"}));
    } else if (!error) {
      is_valid_ = true;
      awaits_continue_ = beast::iequals(parser_.get()[http::field::expect], "100-continue");
    }
    return is_valid_;
  }

  bool allows_another() const { return is_complete_ && keeps_alive_; }

  std::string_view method() const override { return view_of(parser_.get().method_string()); }
  std::string_view target() const override { return view_of(parser_.get().target()); }
  std::string_view header(const char* name) const override { return view_of(parser_.get()[name]); }
  uint64_t body_size() const override { return parser_.content_length().value_or(0); }
  bool has_responded() const override { return has_responded_; }

  bool has_client_left() const override {
    pollfd watched{socket_.tcp.native_handle(), POLLRDHUP};
    return has_failed_ || ::poll(&watched, 1, 0) > 0;
  }

  void stop_reading() override { socket_.shut_down(Socket::Tcp::shutdown_receive); }

  std::string_view read_body() override {
    if (std::exchange(awaits_continue_, false)) send("HTTP/1.1 100 Continue\r\n\r\n");
    piece_.resize(parser_.is_done() ? 0 : kBufferBytes);
    http::buffer_body::value_type& room = parser_.get().body();
    room = {.data = piece_.data(), .size = piece_.size()};
    while (!parser_.is_done() && room.size == piece_.size()) {
      const auto deadline = socket_.shut_down_after(socket_.timeouts.stall, Socket::Tcp::shutdown_receive);
      error_code error;
      http::read_some(socket_, buffer_, parser_, error);
      if (error == asio::error::connection_aborted) refuse("the request's body stops short of its end");
      if (error && error != http::error::need_buffer) refuse("the request's body is malformed: {}", error.message());
    }
    return {piece_.data(), piece_.size() - room.size};
  }

  void respond(const HttpResponse& response) override {
    send_head(response, response.body.size());
    if (parser_.get().method() != http::verb::head) send(response.body);
    is_complete_ = true;
  }

  void start_stream(const HttpResponse& head) override { send_head(head, std::nullopt); }

  void write(std::string_view bytes) override {
    if (!bytes.empty()) send(knows_chunks() ? fmt::format("{:x}\r\n{}\r\n", bytes.size(), bytes) : bytes);
  }

  void end_stream() override {
    if (knows_chunks()) send("0\r\n\r\n");
    is_complete_ = true;
  }

 private:
  bool knows_chunks() const { return parser_.get().version() >= 11; }

  void send(std::string_view bytes) {
    error_code error;
    if (!has_failed_) asio::write(socket_, asio::buffer(bytes), error);
    has_failed_ = has_failed_ || error;
    if (has_failed_) fail(ErrorCode::kUnavailable, "the caller has left");
  }

  void send_head(const HttpResponse& response, std::optional<size_t> body_size) {
    has_responded_ = true;
    // What is left of an unread body would be taken for the next request.
    keeps_alive_ = is_valid_ && parser_.is_done() && parser_.keep_alive() && (body_size || knows_chunks()) &&
                   !response.headers.contains("Connection");
    http::response<http::buffer_body> head;
    head.version(is_valid_ ? parser_.get().version() : 11);
    head.result(response.status);
    head.set(http::field::content_type, response.content_type);
    head.set(http::field::cache_control, "no-store");
    head.set("X-Content-Type-Options", "nosniff");
    for (const auto& [name, value] : response.headers) head.set(name, value);
    head.keep_alive(keeps_alive_);
    body_size ? head.content_length(*body_size) : head.chunked(knows_chunks());
    std::ostringstream text;
    text << head.base();
    send(text.view());
  }

  Socket& socket_;
  beast::flat_buffer& buffer_;
  http::request_parser<http::buffer_body> parser_;
  std::string piece_;
  bool is_valid_ = false;
  bool awaits_continue_ = false;
  bool has_responded_ = false;
  bool keeps_alive_ = false;
  bool is_complete_ = false;
  bool has_failed_ = false;
};

// Tells the client that all has been sent, and gives it a second to read that. Closing with input unread would reset
// the connection, and the client could lose the response.
void hang_up(Socket& socket) {
  const auto deadline = socket.shut_down_after(std::chrono::seconds(1), Socket::Tcp::shutdown_both);
  error_code error;
  if (socket.tls) {
    SSL_set_shutdown(socket.tls->native_handle(), SSL_RECEIVED_SHUTDOWN);  // So that no answer is waited for.
    std::ignore = socket.tls->shutdown(error);
  }
  socket.shut_down(Socket::Tcp::shutdown_send);
  std::array<char, 16 << 10> ignored{};
  while (socket.tcp.read_some(asio::buffer(ignored), error) > 0) continue;
}

}  // namespace

void serve_connection(Socket& socket, const HttpHandler& handle) {
  beast::flat_buffer buffer(kBufferBytes);
  buffer.reserve(kBufferBytes);
  try {
    for (bool is_first = true, goes_on = true; goes_on; is_first = false) {
      Exchange exchange(socket, buffer);
      if (exchange.read_headers(is_first)) handle(exchange);
      if (!exchange.has_responded()) return;
      goes_on = exchange.allows_another();
    }
    hang_up(socket);
  } catch (const std::exception& error) {
    write_log(LogLevel::kDebug, fmt::format("an HTTP connection ended: {}", error.what()));
  }
}

}  // namespace traind
