#pragma once

#include <google/protobuf/message.h>

#include <string>
#include <string_view>

#include "server/http/exchange.h"
#include "server/rest/routes.h"
#include "server/service/caller.h"

namespace traind {

// An HTTP exchange in the terms of an RPC: a request message in, and one message or a stream out.
class RestCall {
 public:
  // `id` is the job's, as the path spells it.
  RestCall(HttpExchange& exchange, const Route& route, std::string_view id, const Caller& caller)
      : exchange_(exchange), route_(route), id_(id), caller_(caller) {}

  HttpExchange& exchange() const { return exchange_; }
  const Caller& caller() const { return caller_; }

  // Sets the fields that the path and the query give.
  void read_url(google::protobuf::Message& request) const;
  // The same, over those of a body in protobuf's JSON mapping, if there is one.
  void read_json(google::protobuf::Message& request, size_t limit, std::string_view what) const;
  // `what` names the body in a refusal.
  std::string read_body(size_t limit, std::string_view what) const;
  // Refuses a body that is announced as larger, before any of it is read.
  void check_body_size(size_t limit, std::string_view what) const;

  void reply(const google::protobuf::Message& message) const;
  // The next bytes of a stream, which is offered for download if it has a name.
  void send(std::string_view bytes, const std::string& file_name = "") const;

 private:
  HttpExchange& exchange_;
  const Route& route_;
  std::string_view id_;
  const Caller& caller_;
};

}  // namespace traind
