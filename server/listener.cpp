#include "server/listener.h"

#include <netinet/tcp.h>

#include <utility>  // Boost 1.74 uses std::exchange without it.

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/thread_pool.hpp>
#include <set>
#include <thread>
#include <tuple>
#include <vector>

#include "base/error.h"

namespace traind {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

struct Listener::Acceptors {
  void accept_next(tcp::acceptor& acceptor) {
    acceptor.async_accept([this, &acceptor](error_code error, tcp::socket socket) {
      if (error) {
        // Out of descriptors, most likely: trying again at once would spin.
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
      } else {
        std::ignore = socket.set_option(tcp::no_delay(true), error);
        // Without this, a quiet stream to a lost machine would never end, and a firewall would forget a quiet call.
        std::ignore = socket.set_option(tcp::socket::keep_alive(true), error);
        const int seconds = kUsualKeepalive.count();
        ::setsockopt(socket.native_handle(), IPPROTO_TCP, TCP_KEEPIDLE, &seconds, sizeof seconds);
        std::ignore = socket.native_non_blocking(true, error);
        on_connection(socket.release());
      }
      accept_next(acceptor);
    });
  }

  asio::thread_pool thread{1};
  std::vector<tcp::acceptor> all;
  OnConnection on_connection;
};

Listener::Listener(Address address, std::string_view protocol, std::string_view flag)
    : address_(std::move(address)), acceptors_(std::make_unique<Acceptors>()) {
  const std::string asked = address_.text();
  const std::string& host = address_.host;
  const std::string bare = host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
  error_code error;
  std::set<asio::ip::address> tried;  // A hosts file may give one address twice.
  for (const auto& entry : tcp::resolver(acceptors_->thread).resolve(bare, "0", error)) {
    const tcp::endpoint endpoint(entry.endpoint().address(), address_.port);
    if (!tried.insert(endpoint.address()).second || error == asio::error::address_in_use) continue;
    try {
      address_.port = acceptors_->all.emplace_back(acceptors_->thread, endpoint).local_endpoint().port();
    } catch (const boost::system::system_error& failure) {
      error = failure.code();
    }
  }
  if (acceptors_->all.empty() || error == asio::error::address_in_use) {
    fail(ErrorCode::kUnavailable, "cannot listen for {} on {}: {}; give another {}", protocol, asked, error.message(),
         flag);
  }
}

Listener::~Listener() {
  acceptors_->thread.stop();
  acceptors_->thread.join();
}

void Listener::start(OnConnection on_connection) {
  acceptors_->on_connection = std::move(on_connection);
  for (tcp::acceptor& acceptor : acceptors_->all) acceptors_->accept_next(acceptor);
}

}  // namespace traind
