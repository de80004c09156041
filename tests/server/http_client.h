#pragma once

#include <arpa/inet.h>
#include <sys/socket.h>

#include <array>
#include <string>

#include "base/error.h"
#include "base/file.h"

namespace traind {

// A plain socket to a port on the loopback address, so that tests decide every byte.
class HttpClient {
 public:
  explicit HttpClient(int port) : socket_(::socket(AF_INET, SOCK_STREAM, 0), "socket") {
    const sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    if (::connect(socket_.descriptor(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
      fail(ErrorCode::kUnavailable, "cannot connect to port {}", port);
    }
  }

  void send(const std::string& request) { socket_.write(std::as_bytes(std::span(request))); }

  // Sends `request`, and returns all that arrives until the server closes the connection.
  std::string exchange(const std::string& request) {
    send(request);
    std::string received;
    std::array<char, 4096> buffer{};
    for (ssize_t count = 0; (count = ::recv(socket_.descriptor(), buffer.data(), buffer.size(), 0)) > 0;) {
      received.append(buffer.data(), count);
    }
    return received;
  }

  std::string get(const std::string& path) { return exchange("GET " + path + " HTTP/1.0\r\n\r\n"); }

 private:
  File socket_;
};

}  // namespace traind
