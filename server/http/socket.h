#pragma once

#include <chrono>
#include <memory>
#include <span>
#include <string_view>

#include "base/file.h"
#include "server/tls.h"

struct ssl_ctx_st;
struct ssl_st;

namespace traind {

using TlsContext = std::shared_ptr<ssl_ctx_st>;
TlsContext make_tls_context(const TlsIdentity& identity);

// A client's connection, with or without TLS. Its calls block, but never past their time. The first one shakes hands.
class Socket {
 public:
  using Clock = std::chrono::steady_clock;

  // Takes over a descriptor that does not block. `tls` may be null.
  Socket(int descriptor, const TlsContext& tls);

  // 0 if the connection has ended or failed, or if the deadline has passed.
  size_t read(std::span<char> into, Clock::time_point deadline);
  // False if the connection has failed, or if the client has taken nothing for `patience`.
  bool write(std::string_view bytes, Clock::duration patience);
  bool has_peer_left() const;

  // Tells the client that all has been sent, and lets it read that.
  void hang_up();
  // `how` is shutdown(2)'s. Another thread may call this.
  void shut_down(int how) const;

 private:
  // Waits until a call that returned `result` is worth repeating. `events` is what it would need without TLS.
  bool wait_to_repeat(ssize_t result, short events, Clock::time_point deadline) const;

  File file_;
  std::shared_ptr<ssl_st> tls_;
};

}  // namespace traind
