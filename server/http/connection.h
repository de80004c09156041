#pragma once

#include <utility>  // Boost 1.74 uses std::exchange without it.

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/thread_pool.hpp>
#include <memory>
#include <optional>

#include "server/http/http_server.h"

namespace traind {

// A client's connection as a blocking Asio stream, with or without TLS. Asio's blocking calls take no deadline, so a
// timer ends one by shutting the socket down.
class Socket : public std::enable_shared_from_this<Socket> {
 public:
  using Tcp = boost::asio::ip::tcp::socket;
  using ErrorCode = boost::system::error_code;

  // Takes over the descriptor. `tls` may be null.
  Socket(boost::asio::thread_pool& timers, int descriptor, boost::asio::ssl::context* tls, HttpTimeouts timeouts)
      : timeouts(timeouts), tcp(timers, boost::asio::ip::tcp::v6(), descriptor) {
    if (tls != nullptr) this->tls.emplace(tcp, *tls);
  }

  // The timer must be kept for as long as the deadline holds.
  [[nodiscard]] boost::asio::steady_timer shut_down_after(std::chrono::milliseconds time, Tcp::shutdown_type how) {
    boost::asio::steady_timer timer(tcp.get_executor(), time);
    timer.async_wait([weak = weak_from_this(), how](ErrorCode cancelled) {
      if (const auto self = weak.lock(); self && !cancelled) self->shut_down(how);
    });
    return timer;
  }

  // Any thread may call this.
  void shut_down(Tcp::shutdown_type how) { ::shutdown(tcp.native_handle(), how); }

  // Every failure is reported as connection_aborted, which sets it apart from the parser's errors.
  template <typename Buffers>
  size_t read_some(const Buffers& buffers, ErrorCode& error) {
    const size_t count = tls ? tls->read_some(buffers, error) : tcp.read_some(buffers, error);
    if (error) error = boost::asio::error::connection_aborted;
    return count;
  }
  template <typename Buffers>
  size_t write_some(const Buffers& buffers, ErrorCode& error) {
    const auto deadline = shut_down_after(timeouts.stall, Tcp::shutdown_both);
    return tls ? tls->write_some(buffers, error) : tcp.write_some(buffers, error);
  }
  // Asio's stream concepts ask for these, and nothing calls them.
  template <typename Buffers>
  size_t read_some(const Buffers& buffers);
  template <typename Buffers>
  size_t write_some(const Buffers& buffers);

  const HttpTimeouts timeouts;
  Tcp tcp;
  std::optional<boost::asio::ssl::stream<Tcp&>> tls;
};

// Serves the socket's requests one after another, until the client leaves or a response must be the last.
void serve_connection(Socket& socket, const HttpHandler& handle);

}  // namespace traind
