#pragma once

#include "server/http/exchange.h"
#include "server/listener.h"
#include "server/service/gate.h"
#include "server/service/quota.h"

namespace traind {

class JobService;

// Whether the request is for something under /v1.
bool is_rest(const HttpExchange& exchange);

// Serves a JobService as REST. Thread-safe.
class RestApi {
 public:
  // A stream holds its connection, so 32 connections are kept free for health probes and short calls.
  static constexpr int kMaxStreams = kMaxConnections - 32;

  RestApi(JobService& service, const Gate& gate) : service_(service), gate_(gate) {}

  void serve(HttpExchange& exchange);

 private:
  JobService& service_;
  const Gate& gate_;
  Quota streams_{kMaxStreams, "streams over HTTP"};
};

}  // namespace traind
