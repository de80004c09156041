#include "server/http/socket.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "base/error.h"

namespace traind {
namespace {

constexpr std::chrono::seconds kLinger{1};
constexpr size_t kMostAtOnce = 1 << 20;

}  // namespace

TlsContext make_tls_context(const TlsIdentity& identity) {
  const auto reader_of = [](const std::string& pem) {
    return std::shared_ptr<BIO>(BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())), BIO_free);
  };
  const TlsContext context(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  const auto chain = reader_of(identity.chain);
  const std::shared_ptr<X509> own(PEM_read_bio_X509(chain.get(), nullptr, nullptr, nullptr), X509_free);
  const std::shared_ptr<EVP_PKEY> key(PEM_read_bio_PrivateKey(reader_of(identity.key).get(), nullptr, nullptr, nullptr),
                                      EVP_PKEY_free);
  if (SSL_CTX_use_cert_and_key(context.get(), own.get(), key.get(), nullptr, 1) != 1) {
    refuse("--tls-cert cannot be used: {}", ERR_error_string(ERR_get_error(), nullptr));
  }
  while (X509* issuer = PEM_read_bio_X509(chain.get(), nullptr, nullptr, nullptr)) {
    SSL_CTX_add_extra_chain_cert(context.get(), issuer);
  }
  ERR_clear_error();  // The chain's end counts as one.
  SSL_CTX_set_min_proto_version(context.get(), TLS1_2_VERSION);
  SSL_CTX_set_mode(context.get(), SSL_MODE_ENABLE_PARTIAL_WRITE);
  return context;
}

Socket::Socket(int descriptor, const TlsContext& tls) : file_(descriptor, "socket") {
  if (!tls) return;
  tls_.reset(SSL_new(tls.get()), SSL_free);
  SSL_set_fd(tls_.get(), descriptor);
  SSL_set_accept_state(tls_.get());
}

size_t Socket::read(std::span<char> into, Clock::time_point deadline) {
  const int most = static_cast<int>(std::min(into.size(), kMostAtOnce));
  while (true) {
    ERR_clear_error();
    const ssize_t count =
        tls_ ? SSL_read(tls_.get(), into.data(), most) : ::recv(file_.descriptor(), into.data(), most, 0);
    if (count > 0) return count;
    if (!wait_to_repeat(count, POLLIN, deadline)) return 0;
  }
}

bool Socket::write(std::string_view bytes, Clock::duration patience) {
  for (auto deadline = Clock::now() + patience; !bytes.empty();) {
    const int most = static_cast<int>(std::min(bytes.size(), kMostAtOnce));
    ERR_clear_error();
    const ssize_t count =
        tls_ ? SSL_write(tls_.get(), bytes.data(), most) : ::send(file_.descriptor(), bytes.data(), most, MSG_NOSIGNAL);
    if (count > 0) {
      bytes.remove_prefix(count);
      deadline = Clock::now() + patience;
    } else if (!wait_to_repeat(count, POLLOUT, deadline)) {
      return false;
    }
  }
  return true;
}

bool Socket::wait_to_repeat(ssize_t result, short events, Clock::time_point deadline) const {
  if (tls_) {
    const int error = SSL_get_error(tls_.get(), static_cast<int>(result));
    if (error != SSL_ERROR_WANT_READ && error != SSL_ERROR_WANT_WRITE) return false;
    events = error == SSL_ERROR_WANT_READ ? POLLIN : POLLOUT;
  } else if (result == 0 || errno != EAGAIN) {
    return false;
  }
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
  pollfd watched{file_.descriptor(), events};
  return left.count() > 0 && ::poll(&watched, 1, static_cast<int>(left.count())) != 0;
}

bool Socket::has_peer_left() const {
  pollfd watched{file_.descriptor(), POLLRDHUP};
  return ::poll(&watched, 1, 0) > 0;
}

void Socket::hang_up() {
  if (tls_) SSL_shutdown(tls_.get());
  tls_.reset();
  shut_down(SHUT_WR);
  // Closing with input unread would reset the connection, and the client could lose the response.
  std::array<char, 16 << 10> ignored{};
  const auto deadline = Clock::now() + kLinger;
  while (read(ignored, deadline) > 0 && Clock::now() < deadline) continue;
}

void Socket::shut_down(int how) const { ::shutdown(file_.descriptor(), how); }

}  // namespace traind
