#include "server/rest/rest_api.h"

#include <fmt/format.h>

#include <vector>

#include "server/http/url.h"
#include "server/rest/rest_call.h"

namespace traind {
namespace {

// If the path fits the route: what stands in it for the route's key, which may be nothing.
std::optional<std::string_view> match(const Route& route, std::string_view path) {
  const size_t start = route.path.find('{');
  if (start == std::string_view::npos) return path == route.path ? std::optional<std::string_view>("") : std::nullopt;
  if (!path.starts_with(route.path.substr(0, start))) return std::nullopt;
  const std::string_view key = path.substr(start, path.find_first_of("/:", start) - start);
  if (key.empty() || path.substr(start + key.size()) != route.path.substr(route.path.find('}') + 1))
    return std::nullopt;
  return key;
}

Call call_of(HttpExchange& exchange, std::string_view rpc) {
  return {.method = std::string(rpc),
          .authorization = exchange.header("Authorization"),
          .has_left = [&exchange] { return exchange.has_client_left(); },
          .interrupt = [&exchange](const grpc::Status&) { exchange.stop_reading(); }};
}

// A route of text sends its RPC's own messages to a client that asks for them. Unlike text, they can be keepalives.
Route as_accepted(Route route, const HttpExchange& exchange) {
  if (route.reply == Route::Reply::kText && exchange.header("Accept") == content_type(Route::Reply::kJsonLines)) {
    route.reply = Route::Reply::kJsonLines;
  }
  return route;
}

void refuse_route(HttpExchange& exchange, Gate& gate, const std::vector<std::string_view>& allowed) {
  const std::string methods = fmt::format("{}", fmt::join(allowed, ", "));
  const grpc::Status status = gate.pass(call_of(exchange, "Unknown"), [&](const Caller&) {
    if (allowed.empty()) fail(ErrorCode::kNotFound, "there is no such route; /openapi.json lists them");
    fail(ErrorCode::kUnimplemented, "wrong method");
  });
  exchange.respond(status.error_code() == grpc::UNIMPLEMENTED ? wrong_method_response(methods)
                                                              : error_response(status));
}

}  // namespace

bool is_rest(const HttpExchange& exchange) { return exchange.target().starts_with("/v1/"); }

void RestApi::serve(HttpExchange& exchange) {
  std::vector<std::string_view> allowed;
  for (const Route& route : routes()) {
    const std::optional<std::string_view> key = match(route, path_of(exchange.target()));
    if (!key) continue;
    if (route.method == exchange.method()) return serve_route(exchange, as_accepted(route, exchange), *key);
    allowed.push_back(route.method);
  }
  refuse_route(exchange, gate_, allowed);
}

void RestApi::serve_route(HttpExchange& exchange, const Route& route, std::string_view key) {
  Call call = call_of(exchange, route.rpc);
  if (route.key() == "id") call.id = key;
  const bool is_stream = route.reply != Route::Reply::kJson;
  std::optional<HttpResponse> reply;
  const grpc::Status status = gate_.pass(call, [&](const Caller& caller) {
    const Quota::Slot slot = is_stream ? streams_.take() : nullptr;
    RestCall rest(exchange, route, key, caller, reply);
    route.handle(service_, rest);
    if (is_stream) rest.send("");  // Even an empty stream needs its headers sent.
  });
  // A call is complete only now, so that its caller finds its events stored.
  if (status.ok()) return reply ? exchange.respond(*reply) : exchange.end_stream();
  if (!exchange.has_responded()) return exchange.respond(error_response(status));
  // Only JSON can carry an error in the midst of a stream. The others are cut short.
  if (route.reply == Route::Reply::kJsonLines) {
    exchange.write(error_response(status).body);
    exchange.end_stream();
  }
}

}  // namespace traind
