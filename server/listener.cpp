#include "server/listener.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <memory>
#include <system_error>

#include "base/error.h"

namespace traind {
namespace {

constexpr std::chrono::milliseconds kAcceptPause{100};

void enable(int socket, int level, int option) {
  const int on = 1;
  ::setsockopt(socket, level, option, &on, sizeof on);
}

// The port has the same offset in IPv4 and IPv6 addresses.
in_port_t& port_in(sockaddr& address) { return reinterpret_cast<sockaddr_in&>(address).sin_port; }

}  // namespace

Listener::Listener(Address address, std::string_view protocol, std::string_view flag)
    : address_(std::move(address)), wake_(::eventfd(0, EFD_CLOEXEC), "eventfd") {
  const auto give_up = [&, asked = address_.text()](const std::string& cause) {
    fail(ErrorCode::kUnavailable, "cannot listen for {} on {}: {}; give another {}", protocol, asked, cause, flag);
  };
  const std::string& host = address_.host;
  const std::string bare = host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = ::getaddrinfo(bare.c_str(), nullptr, &hints, &found)) give_up(::gai_strerror(error));
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> owner(found, ::freeaddrinfo);

  int error = 0;
  std::vector<std::string_view> tried;  // A hosts file may give one address twice.
  for (addrinfo* entry = found; entry != nullptr && error != EADDRINUSE; entry = entry->ai_next) {
    port_in(*entry->ai_addr) = htons(address_.port);
    const std::string_view bytes(reinterpret_cast<const char*>(entry->ai_addr), entry->ai_addrlen);
    if (std::ranges::find(tried, bytes) != tried.end()) continue;
    tried.push_back(bytes);
    const int descriptor = ::socket(entry->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    File socket(descriptor, address_.text());
    enable(descriptor, SOL_SOCKET, SO_REUSEADDR);
    if (::bind(descriptor, entry->ai_addr, entry->ai_addrlen) != 0 || ::listen(descriptor, SOMAXCONN) != 0 ||
        ::getsockname(descriptor, entry->ai_addr, &entry->ai_addrlen) != 0) {
      error = errno;
      continue;
    }
    address_.port = ntohs(port_in(*entry->ai_addr));
    sockets_.push_back(std::move(socket));
  }
  if (sockets_.empty() || error == EADDRINUSE) give_up(std::generic_category().message(error));
}

void Listener::start(OnConnection on_connection) {
  thread_ = std::jthread([this, take = std::move(on_connection)](const std::stop_token& stop) {
    const std::stop_callback wake(stop, [this] { ::eventfd_write(wake_.descriptor(), 1); });
    accept_until(stop, take);
  });
}

void Listener::accept_until(const std::stop_token& stop, const OnConnection& on_connection) const {
  std::vector<pollfd> watched{{wake_.descriptor(), POLLIN}};
  for (const File& socket : sockets_) watched.push_back({socket.descriptor(), POLLIN});
  while (!stop.stop_requested()) {
    ::poll(watched.data(), watched.size(), -1);
    for (const File& socket : sockets_) {
      const int descriptor = ::accept4(socket.descriptor(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
      if (descriptor >= 0) {
        enable(descriptor, IPPROTO_TCP, TCP_NODELAY);
        enable(descriptor, SOL_SOCKET, SO_KEEPALIVE);  // Or a quiet stream to a lost machine would never end.
        on_connection(descriptor);
      } else if (errno != EAGAIN && errno != ECONNABORTED) {
        std::this_thread::sleep_for(kAcceptPause);  // Out of descriptors, most likely: trying again at once would spin.
      }
    }
  }
}

}  // namespace traind
