#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "proto/status.h"

namespace traind {

inline constexpr const char* kJsonType = "application/json";

struct HttpResponse {
  std::string content_type;
  std::string body;
  int status = 200;
  std::map<std::string, std::string> headers;
};

// {"error": {"code", "status", "message"}} on one line. `http_code` overrides the one that the status stands for.
HttpResponse error_response(const grpc::Status& status, std::optional<int> http_code = std::nullopt);
// `allowed` is as in "GET, POST".
HttpResponse wrong_method_response(const std::string& allowed);

// One request whose headers have arrived, and its response. Calls block, and throw an Error if the client fails them.
// A handler calls respond() once, or else start_stream(), write() and end_stream(). If it leaves a stream open, the
// connection is cut, so that the client knows that something is missing.
class HttpExchange {
 public:
  virtual std::string_view method() const = 0;
  // The path and the query, as they were sent.
  virtual std::string_view target() const = 0;
  // Empty if there is none.
  virtual std::string_view header(const char* name) const = 0;
  // What the client announced, or 0.
  virtual uint64_t body_size() const = 0;
  // The body's next bytes, which are valid until the next call. Empty at its end.
  virtual std::string_view read_body() = 0;
  virtual bool has_client_left() const = 0;
  // Makes read_body() fail rather than wait, and the client count as gone. A response can still be sent. Any thread may
  // call this.
  virtual void stop_reading() = 0;

  virtual void respond(const HttpResponse& response) = 0;
  virtual void start_stream(const HttpResponse& head) = 0;
  virtual void write(std::string_view bytes) = 0;
  virtual void end_stream() = 0;
  virtual bool has_responded() const = 0;

 protected:
  ~HttpExchange() = default;
};

}  // namespace traind
