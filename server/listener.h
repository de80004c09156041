#pragma once

#include <cstddef>
#include <functional>
#include <string_view>
#include <thread>
#include <vector>

#include "base/address.h"
#include "base/file.h"

namespace traind {

// On each of the daemon's ports.
inline constexpr size_t kMaxConnections = 256;

// Accepts TCP connections on a thread of its own, until it is destroyed.
class Listener {
 public:
  // Takes over the descriptor, which does not block.
  using OnConnection = std::function<void(int descriptor)>;

  // Listens on every address that the host has here, or throws. `flag` is how the user would name another.
  Listener(Address address, std::string_view protocol, std::string_view flag);
  Listener(const Listener&) = delete;

  // With the port that was really bound.
  const Address& address() const { return address_; }

  // Until this is called, clients wait.
  void start(OnConnection on_connection);

 private:
  void accept_until(const std::stop_token& stop, const OnConnection& on_connection) const;

  Address address_;
  std::vector<File> sockets_;
  File wake_;
  std::jthread thread_;
};

}  // namespace traind
