#pragma once

#include "server/http/exchange.h"
#include "server/listener.h"
#include "server/service/gate.h"
#include "server/service/quota.h"

namespace traind {

class JobService;
struct Route;

// Whether the request is for something under /v1.
bool is_rest(const HttpExchange& exchange);

// Serves a JobService as REST. Thread-safe.
class RestApi {
 public:
  // A stream holds its connection, so 32 connections are kept free for health probes and short calls.
  static constexpr int kMaxStreams = kMaxConnections - 32;

  RestApi(JobService& service, Gate& gate) : service_(service), gate_(gate) {}

  void serve(HttpExchange& exchange);

 private:
  void serve_route(HttpExchange& exchange, const Route& route, std::string_view key);

  JobService& service_;
  Gate& gate_;
  Quota streams_{kMaxStreams, "streams over HTTP"};
};

}  // namespace traind
