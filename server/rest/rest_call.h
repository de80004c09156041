#pragma once

#include <google/protobuf/message.h>

#include <optional>
#include <string>
#include <string_view>

#include "server/http/exchange.h"
#include "server/rest/routes.h"
#include "server/service/caller.h"

namespace traind {

// An HTTP exchange in the terms of an RPC: a request message in, and one message or a stream out.
class RestCall {
 public:
  // `key` is what the path has for the route's key. reply() sets `reply`. Without one, the handler has started a
  // stream.
  RestCall(HttpExchange& exchange, const Route& route, std::string_view key, const Caller& caller,
           std::optional<HttpResponse>& reply)
      : exchange_(exchange), route_(route), key_(key), caller_(caller), reply_(reply) {}

  HttpExchange& exchange() const { return exchange_; }
  const Caller& caller() const { return caller_; }
  bool sends_lines() const { return route_.reply == Route::Reply::kJsonLines; }

  // Sets the request's fields from the URL's path and query string.
  void read_url(google::protobuf::Message& request) const;
  // Parses the body, if there is one, in protobuf's JSON mapping. Then applies read_url(), whose fields win.
  void read_json(google::protobuf::Message& request, size_t limit, std::string_view what) const;
  // `what` names the body in a refusal.
  std::string read_body(size_t limit, std::string_view what) const;
  // Refuses a body that is announced as larger, before any of it is read.
  void check_body_size(size_t limit, std::string_view what) const;

  void reply(const google::protobuf::Message& message) const;
  // Sends the next bytes of a streamed reply. With a `file_name`, the reply is offered as a download.
  void send(std::string_view bytes, const std::string& file_name = "") const;

 private:
  HttpExchange& exchange_;
  const Route& route_;
  std::string_view key_;
  const Caller& caller_;
  std::optional<HttpResponse>& reply_;
};

}  // namespace traind
