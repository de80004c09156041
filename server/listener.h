#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <string_view>

#include "base/address.h"

namespace traind {

// The limit on open connections, for each of the daemon's ports.
inline constexpr size_t kMaxConnections = 256;

// Well under the 60 s after which common proxies and load balancers cut an idle connection.
inline constexpr std::chrono::seconds kUsualKeepalive{15};

// Accepts TCP connections on a thread of its own, until it is destroyed.
class Listener {
 public:
  // The callback owns the descriptor, which is non-blocking.
  using OnConnection = std::function<void(int descriptor)>;

  // Listens on every local address that the host resolves to, or throws. The error names `flag` as the remedy.
  Listener(Address address, std::string_view protocol, std::string_view flag);
  ~Listener();

  // The listening address, with the port that was really bound.
  const Address& address() const { return address_; }

  // Until this is called, clients wait.
  void start(OnConnection on_connection);

 private:
  struct Acceptors;

  Address address_;
  std::unique_ptr<Acceptors> acceptors_;
};

}  // namespace traind
